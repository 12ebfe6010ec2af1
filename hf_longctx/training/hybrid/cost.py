"""States what making a hybrid costs, for the forecast."""

import torch
from transformers import TrainingArguments

from hf_longctx.models.config import BackboneConfig
from hf_longctx.planning.cost import Cost, Passes
from hf_longctx.training.hybrid.budget import Budget, Start
from hf_longctx.training.hybrid.design import Design
from hf_longctx.training.hybrid.rows import ADDED_TOKENS, PLAIN_TOKENS
from hf_longctx.training.recall.precision import is_likely_to_round
from hf_longctx.training.recall.text import own_size

_USUAL_ROW, _LONGEST_ROW = 770, 1100  # tokens
_TRAINED_BYTES = 12  # of a weight in float32, its gradient and its momentum
_REHEARSAL = 0.7  # of a pass through one layer


def hybrid_cost(decoder: BackboneConfig, design: Design, args: TrainingArguments) -> Cost:
    replaced, layers = design.replaced(decoder), decoder.num_hidden_layers
    share, batch, batches = len(replaced) / layers, args.train_batch_size, args.gradient_accumulation_steps
    budget = Budget.of(decoder, design, args.max_steps, batch * batches * args.world_size)

    tokens = min(_USUAL_ROW, decoder.context_length)
    teaching = Passes(args.max_steps * batches, tokens, rows=batch, scored=budget.distilling / args.max_steps)
    fitting = Passes(budget.fitting * batches, tokens, True, batch, layers=share / 2, scored=0)
    distilling = Passes(budget.distilling * batches, tokens, True, batch)
    longest = Passes(0, min(_LONGEST_ROW, decoder.context_length), True, batch)  # which sets the memory

    besides = [Passes(budget.own_texts, own_size(decoder.context_length)), *_starting(decoder, budget.to_keep, share)]
    if design.full_layers is None:
        trials = Passes(2 * budget.trials * (layers + len(replaced)), tokens, layers=0.6, scored=0.5)
        besides += [*_starting(decoder, budget.to_rank, 1), trials]

    # Mamba-2 trains only a copy of attention's values and output, which is smaller than attention.
    with torch.device("meta"):
        mixer = (decoder if design.makes_mamba(decoder) else design.planned(decoder)).layer(replaced[0]).mixer.build()
    assert mixer is not None
    weights = sum(parameter.numel() for parameter in mixer.parameters())
    held = weights * max(_TRAINED_BYTES * len(replaced), 4 * layers) + 4 * decoder.hidden_size**2 * layers
    rounds = is_likely_to_round(decoder, on_cpu=args.device.type == "cpu")
    return Cost(args.max_steps, [teaching, fitting, distilling, longest], besides, held, in_bfloat16=rounds)


def _starting(decoder: BackboneConfig, start: Start, share: float) -> list[Passes]:
    """The teacher reads the rows, and that share of the layers then solves or rehearses on them."""
    tokens = min(PLAIN_TOKENS, decoder.context_length) + ADDED_TOKENS
    reading = Passes(1 + share, tokens, rows=start.rows, scored=0)
    return [reading, Passes(start.rehearsals * _REHEARSAL, tokens, layers=share, scored=0)]
