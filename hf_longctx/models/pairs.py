"""Scores the two answers of each preference pair, and reads the prompt that they share only once.

The prompt's states fork: both answers start from them, and their gradients add up there.
"""

from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.utils import ModelOutput

from hf_longctx.layers.contract import Context, State
from hf_longctx.models.backbone import Backbone
from hf_longctx.models.causal_lm import CausalLM
from hf_longctx.models.long_rows import Rows, stretch_of
from hf_longctx.models.rope import rope_lengths
from hf_longctx.models.stock.causal_lm import StockCausalLM
from hf_longctx.ops.logprobs import AS_IT_IS, CPU_CHUNK_BYTES, IGNORE, Finish, token_logprobs
from hf_longctx.parallel.collectives import all_gather
from hf_longctx.parallel.split import Split
from hf_longctx.segments import read_layout

_STATISTICS = ("entropy", "mean_logits", "is_top1", "log_sum_sq_probs")


@dataclass
class PairScores(ModelOutput):
    """What TRL's losses and logs read. Each is (rows, length − 1), and 0 where no answer is predicted."""

    log_probs: Tensor | None = None
    entropy: Tensor | None = None
    mean_logits: Tensor | None = None
    is_top1: Tensor | None = None
    log_sum_sq_probs: Tensor | None = None
    aux_loss: Tensor | None = None


def score_pairs(
    model: CausalLM | StockCausalLM,
    input_ids: Tensor,
    attention_mask: Tensor,
    labels: Tensor,
    sequence_group: dist.ProcessGroup | None = None,
    with_statistics: bool = True,
    **options: object,
) -> PairScores:
    """The rows are padded on the right. The first half holds the chosen answers, and the second the rejected ones.

    A stock class has no states to fork, so it reads each row whole. `options` go to its forward pass.
    """
    targets, aux_loss = F.pad(labels[:, 1:], (0, 1), value=IGNORE), None
    if isinstance(model, StockCausalLM):
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask} | options
        if sequence_group is None:
            outputs, hidden = model.run_to_head(inputs)
            aux_loss = outputs.get("aux_loss")
        else:
            hidden, targets = model.run_stretch(inputs, targets, sequence_group)
        stretches = sequence_group.size() if sequence_group else 1
        columns, finish = torch.arange(stretches * targets.shape[1]).to(labels), model.finish
    else:
        prompts, answers = _fork(model.model, input_ids, attention_mask, targets, sequence_group)
        hidden, targets = _read_answers(model.model, prompts, answers, sequence_group)
        columns, finish = answers.positions, AS_IT_IS

    head, vocabulary = model.get_output_embeddings(), model.config.vocab_size
    found = token_logprobs(hidden, head, targets, vocabulary, finish)[..., None]
    if with_statistics:
        found = torch.cat([found, _statistics(hidden, head, targets, vocabulary, finish).to(found)], 2)
    if sequence_group is not None:
        found = all_gather(found, sequence_group).movedim(0, 1).flatten(1, 2)
    (rows, length), places = labels.shape, columns.clamp(max=labels.shape[1] - 1)[..., None].expand_as(found)
    whole = found.new_zeros(rows, length, found.shape[2]).scatter_add(1, places.to(found.device), found)[:, :-1]
    scores = dict(zip(("log_probs", *_STATISTICS), whole.unbind(2)))
    scores = {name: t if name == "log_probs" else t.detach() for name, t in scores.items()}
    return PairScores(**scores | ({"is_top1": scores["is_top1"] > 0} if with_statistics else {}), aux_loss=aux_loss)


def _fork(
    model: Backbone, ids: Tensor, mask: Tensor, targets: Tensor, group: dist.ProcessGroup | None
) -> tuple[Rows, Rows]:
    """Cut the rows where the first answer begins to be predicted: into one prompt for each pair, and the rest."""
    (rows, length), device = ids.shape, ids.device
    shared = (targets != IGNORE).int().argmax(1).view(2, -1).amin(0)  # (pairs,)
    lengths = rope_lengths(model.config, read_layout(ids, mask), None, None)
    if lengths is not None:  # the prompt's frequencies depend on the answer that follows
        lengths = lengths[:, :1]
        shared = shared * (lengths[: rows // 2, 0] == lengths[rows // 2 :, 0])

    def columns(count: Tensor) -> Tensor:
        count_of_all = max(int(count.max()), 1)  # all ranks must take both passes, under FSDP too
        return torch.arange(
            stretch_of(model, count_of_all, group) * group.size() if group else count_of_all, device=device
        )

    def cut(index: Tensor, starts: Tensor) -> Rows:
        inside, count = index.clamp(0, length - 1), len(index)
        wanted = targets[:count].gather(1, inside).masked_fill(index != inside, IGNORE)
        limits = None if lengths is None else lengths[:count].expand_as(index)
        return Rows(ids[:count].gather(1, inside), wanted, index.clamp(min=0), starts if starts.any() else None, limits)

    # The prompts end together, so that their states lie at the end. What comes before a short one is another document.
    before = columns(shared)
    index = before - len(before) + shared[:, None]
    after = shared.repeat(2)[:, None] + columns(mask.sum(1) - 1 - shared.repeat(2))
    return cut(index, (index == 0) & (before > 0)), cut(after, after == 0)


def _read_answers(
    model: Backbone, prompts: Rows, answers: Rows, group: dist.ProcessGroup | None
) -> tuple[Tensor, Tensor]:
    """Return the last hidden states and the targets of the answers, or of this rank's stretch of them."""

    def own(rows: Rows, past: Tensor | None) -> tuple[Rows, Context]:
        if group is None:
            return rows, model.make_context(rows.layout(past), rows.rope_lengths)
        stretch = rows.ids.shape[1] // group.size()
        part = rows.part(stretch * group.rank(), stretch * (group.rank() + 1))
        context = model.make_context(part.layout(), part.rope_lengths)
        return part, replace(context, split=Split(group, rows.layout(past).segments))

    def twice(layer: int) -> State:
        return {
            n: t.expand(2, *t.shape[1:]) if len(t) == 1 else torch.cat([t, t]) for n, t in states.pop(layer).items()
        }

    states: dict[int, State] = {}
    part, context = own(prompts, None)
    model.run_layers(model.embed_tokens(part.ids), context, write=states.__setitem__)
    part, context = own(answers, None if prompts.starts is None else answers.positions[:, 0])
    return model.run_layers(model.embed_tokens(part.ids), context, twice)[0], part.targets


@torch.no_grad()
def _statistics(hidden: Tensor, head: nn.Module, targets: Tensor, vocabulary: int, finish: Finish) -> Tensor:
    """(rows, length, 4): `_STATISTICS` for each token that predicts a target."""
    flat, wanted = hidden.flatten(0, 1), targets.flatten().to(hidden.device)
    found = flat.new_zeros(len(flat), len(_STATISTICS), dtype=torch.float32)
    for index in (wanted != IGNORE).nonzero()[:, 0].split(max(1, CPU_CHUNK_BYTES // (4 * vocabulary))):
        logits = finish(head(flat[index]).float()).to(flat.device)
        p = logits.softmax(1)
        parts = torch.special.entr(p).sum(1), logits.mean(1), logits.argmax(1) == wanted[index], p.square().sum(1).log()
        found[index] = torch.stack(parts, 1)
    return found.view(*targets.shape, -1)
