"""States what making a hybrid costs, for the forecast."""

import torch
from transformers import TrainingArguments

from hf_longctx.models.config import BackboneConfig
from hf_longctx.planning.cost import Cost, Passes
from hf_longctx.training.hybrid.design import Design
from hf_longctx.training.hybrid.train import FITTING_SHARE, RANKING_ROWS, starting_rows

_USUAL_ROW, _LONGEST_ROW, _WRITTEN_TEXT = 770, 1100, 128  # tokens
_TRAINED_BYTES = 12  # of a weight in float32, its gradient and its momentum


def hybrid_cost(decoder: BackboneConfig, design: Design, args: TrainingArguments) -> Cost:
    replaced, layers = design.replaced(decoder), decoder.num_hidden_layers
    with torch.device("meta"):
        mixer = design.planned(decoder).layer(replaced[0]).mixer.build()
    assert mixer is not None
    weights = sum(parameter.numel() for parameter in mixer.parameters())

    batch, tokens = args.train_batch_size, min(_USUAL_ROW, decoder.context_length)
    batches = args.max_steps * args.gradient_accumulation_steps
    teaching = Passes(batches, tokens, rows=batch, scored=1 - FITTING_SHARE)
    fitting = Passes(FITTING_SHARE * batches, tokens, True, batch, layers=len(replaced) / layers / 2, scored=0)
    training = Passes((1 - FITTING_SHARE) * batches, tokens, True, batch)
    longest = Passes(0, min(_LONGEST_ROW, decoder.context_length), True, batch)  # which sets the memory

    writing = Passes(batches * batch * args.world_size / 2, _WRITTEN_TEXT)
    starting = Passes(4, tokens, rows=starting_rows(decoder), scored=0)  # solving takes three passes' time
    trials = RANKING_ROWS * (layers + len(replaced)) if design.full_layers is None else 0
    ranking = Passes(trials, tokens, layers=0.6, scored=0.3)
    held = weights * max(_TRAINED_BYTES * len(replaced), 4 * layers) + 4 * decoder.hidden_size**2 * layers
    return Cost(args.max_steps, [teaching, fitting, training, longest], [writing, starting, ranking], held)
