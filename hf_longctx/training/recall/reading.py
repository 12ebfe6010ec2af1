"""Reads a row of a few hundred tokens as if it were long, at a cost that does not depend on that length.

The row's gaps are filled with a sample of stored keys and values from other text. Each counts for as many keys as it
stands for, so attention is diluted as it would be in the whole row.
"""

import math
import random
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_longctx.layers.rope import rotation_by
from hf_longctx.models import rope
from hf_longctx.models.decoder import Decoder
from hf_longctx.ops.attention.reference import Pattern
from hf_longctx.segments import read_layout
from hf_longctx.training.recall.gains import attention_layers
from hf_longctx.training.recall.practice import Row

SAMPLED_KEYS = 512  # for one row
_BLOCK = 128  # queries that are scored at a time, against the keys up to the last of them
_SINKS = 8  # A text's first keys draw attention wherever they lie, so they stand for no others.

Stored = dict[int, Tensor]  # by layer: keys and values before norms and RoPE, (2, tokens, heads · d)


class Block(NamedTuple):
    """Some queries, and the keys that they may see."""

    distances: Tensor  # (queries, keys)
    bias: Tensor  # the logarithm of each key's weight, or -inf for a key that comes after the query


@torch.no_grad()
def stored_keys(model: PreTrainedModel, texts: Sequence[list[int]]) -> Stored:
    """Read the texts, and keep their keys and values."""
    found: dict[int, list[Tensor]] = {index: [] for index in attention_layers(model)}
    for ids in texts:
        seen: Stored = {}
        read_spread(model, Row(ids, list(range(len(ids)))), {}, seen)
        for index, own in seen.items():
            found[index].append(own[:, _SINKS:])
    return {index: torch.cat(parts, 1) for index, parts in found.items()}


def read_spread(model: PreTrainedModel, row: Row, stored: Stored, seen: Stored | None = None) -> Tensor:
    """The row's last hidden states, (tokens, width). `seen` gets its keys and values."""
    backbone, config, layers = Decoder(model).backbone, model.config, attention_layers(model)
    ids = torch.tensor([row.ids], device=model.device)
    gaps, weight = _sample_gaps(row)
    available = min((own.shape[1] for own in stored.values()), default=0)
    chosen = ids.new_tensor(random.Random(row.seed).choices(range(available), k=len(gaps)))

    queries = ids.new_tensor(row.positions)
    keys, order = ids.new_tensor(gaps + row.positions).sort()
    blocks = _blocks(queries, keys, torch.where(order < len(gaps), math.log(weight), 0.0))
    frequencies = rope.frequencies_on(ids.device, config)
    query_rotation, key_rotation = rotation_by(frequencies, queries[None]), rotation_by(frequencies, keys[None])

    def attend(index: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        layer = layers[index]
        if seen is not None:
            seen[index] = torch.cat([k, v])
        if gaps:
            others = stored[index].to(k.device).index_select(1, chosen).to(k.dtype)
            k, v = torch.cat([others, torch.cat([k, v])], 1).index_select(1, order).chunk(2)
        q = query_rotation.apply(layer.heads(q, layer.q_norm))
        k = key_rotation.apply(layer.heads(k, layer.k_norm))
        return _attention(q[0], k[0], layer.heads(v)[0], blocks, config.attention_pattern(index))[None]

    context = backbone.make_context(read_layout(ids))
    context.attend = attend
    return backbone.run_layers(backbone.embed_tokens(ids), context)[0][0]


def _blocks(queries: Tensor, keys: Tensor, log_weights: Tensor) -> list[Block]:
    """Queries and keys are given by their positions, in rising order."""
    blocks = []
    for own in queries.split(_BLOCK):
        distances = own[:, None] - keys[keys <= own[-1]]
        blocks.append(Block(distances, torch.where(distances < 0, -torch.inf, log_weights[: distances.shape[1]])))
    return blocks


def _attention(q: Tensor, k: Tensor, v: Tensor, blocks: list[Block], pattern: Pattern) -> Tensor:
    """(tokens, heads, d) → (tokens, heads · d). On a CPU, these products have a far quicker gradient than sdpa."""
    k, v = k.permute(1, 2, 0).contiguous(), v.transpose(0, 1).contiguous()
    grouped = (q * pattern.scale).unflatten(1, (len(k), -1)).permute(1, 2, 0, 3)  # (key heads, group, tokens, d)
    outputs = []
    for own, (distances, bias) in zip(grouped.split(_BLOCK, 2), blocks):
        if pattern.window is not None:
            bias = bias.masked_fill(distances >= pattern.window, -torch.inf)
        scores = (own.flatten(1, 2) @ k[:, :, : bias.shape[1]]).unflatten(1, own.shape[1:3])
        shares = (scores + bias.to(scores.dtype)).softmax(-1)
        outputs.append((shares.flatten(1, 2) @ v[:, : bias.shape[1]]).view(own.shape))
    return torch.cat(outputs, 2).permute(2, 0, 1, 3).flatten(1)


def _sample_gaps(row: Row) -> tuple[list[int], float]:
    """Choose evenly among the positions that the row skips. Also return how many of them each one stands for."""
    skipped_before = torch.tensor(row.positions) - torch.arange(len(row.ids))
    total = int(skipped_before[-1])
    if not total:
        return [], 1.0
    count = min(total, SAMPLED_KEYS)
    numbers = torch.arange(count) * total // count  # among the skipped positions
    return (numbers + torch.searchsorted(skipped_before, numbers, right=True)).tolist(), total / count
