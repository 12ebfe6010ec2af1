"""Reads a row of a few hundred tokens as if it were long, at a cost that does not depend on that length.

The row's gaps are filled with a sample of stored keys and values from other text. Each counts for as many keys as it
stands for, so attention is diluted as it would be in the whole row. The keys are stored as the model rotated them, at
positions all over the length, so nothing here depends on a family's kind of RoPE.
"""

import math
import random
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_longctx.layers.contract import Heads
from hf_longctx.models.decoder import Decoder, input_device
from hf_longctx.training.recall.practice import Row

SAMPLED_KEYS = 512  # for one row
_BLOCK = 128  # queries that are scored at a time, against the keys up to the last of them

KeysAndValues = dict[nn.Module, tuple[Tensor, Tensor]]  # by attention module, each (heads, tokens, d)


class Stored(NamedTuple):
    """Keys and values of other text. They wait on the host."""

    positions: Tensor  # (tokens,)
    layers: KeysAndValues


NOTHING_STORED = Stored(torch.zeros(0, dtype=torch.long), {})


class Block(NamedTuple):
    """Some queries, and the keys that they may see."""

    distances: Tensor  # (queries, keys)
    bias: Tensor  # the logarithm of each key's weight, or -inf for a key that comes after the query


@torch.no_grad()
def stored_keys(model: PreTrainedModel, rows: Sequence[Row]) -> Stored:
    """Read the rows, and keep the keys and values at their held places."""
    found: dict[nn.Module, list[list[Tensor]]] = defaultdict(list)
    for row in rows:
        seen: KeysAndValues = {}
        read_spread(model, row, NOTHING_STORED, seen)
        for module, pair in seen.items():
            found[module].append([part[:, row.held].cpu() for part in pair])
    layers = {}
    for module, pairs in found.items():
        keys, values = zip(*pairs)
        layers[module] = torch.cat(keys, 1), torch.cat(values, 1)
    return Stored(torch.tensor([row.positions[place] for row in rows for place in row.held]), layers)


def read_spread(model: PreTrainedModel, row: Row, stored: Stored, seen: KeysAndValues | None = None) -> Tensor:
    """The states that the head reads, (tokens, width). `seen` gets the row's keys and values."""
    device, queries = input_device(model), torch.tensor(row.positions)
    chosen, weight = _sample(stored.positions, row)
    keys, order = torch.cat([stored.positions[chosen], queries]).sort()
    log_weights = torch.where(order < len(chosen), math.log(weight), 0.0)
    blocks = _blocks(queries.to(device), keys.to(device), log_weights.to(device))

    def attend(heads: Heads) -> Tensor:
        k, v = heads.k[0], heads.v[0]
        if seen is not None:
            seen[heads.module] = k, v
        if len(chosen):
            other_keys, other_values = (part.index_select(1, chosen).to(v) for part in stored.layers[heads.module])
            k = torch.cat([other_keys, k], 1).index_select(1, order.to(k.device))
            v = torch.cat([other_values, v], 1).index_select(1, order.to(v.device))
        return _attention(heads, k, v, blocks)[None]

    batch = {"input_ids": torch.tensor([row.ids], device=device), "position_ids": queries[None].to(device)}
    return Decoder(model).hidden(batch | {"attend": attend})[0]


def _sample(stored: Tensor, row: Row) -> tuple[Tensor, float]:
    """Choose among the stored keys whose positions the row skips. Also return how many keys each one stands for."""
    if not (row.has_gaps and len(stored)):
        return stored[:0], 1.0
    # The stored keys lie in clusters. One that came right before a piece would count for far more near keys than fit.
    margin = int(stored.sort().values.diff().max()) // 2
    own = torch.tensor(row.positions)
    following = own[torch.searchsorted(own, stored).clamp(max=len(own) - 1)]
    usable = (following - stored > margin).nonzero()[:, 0].tolist()
    chosen = random.Random(row.seed).sample(usable, min(len(usable), SAMPLED_KEYS))
    skipped = row.positions[-1] + 1 - len(row.ids)
    return stored.new_tensor(chosen), skipped / max(len(chosen), 1)


def _blocks(queries: Tensor, keys: Tensor, log_weights: Tensor) -> list[Block]:
    """Queries and keys are given by their positions, in rising order."""
    blocks = []
    for own in queries.split(_BLOCK):
        distances = own[:, None] - keys[keys <= own[-1]]
        blocks.append(Block(distances, torch.where(distances < 0, -torch.inf, log_weights[: distances.shape[1]])))
    return blocks


def _attention(heads: Heads, k: Tensor, v: Tensor, blocks: list[Block]) -> Tensor:
    """Attend to k and v, and return (tokens, heads, d). On a CPU, these products have a quicker gradient than sdpa."""
    pattern, k = heads.pattern, k.mT.contiguous()
    grouped = (heads.q[0] * pattern.scale).unflatten(0, (len(k), -1))  # (key heads, group, tokens, d)
    outputs = []
    for q, (distances, bias) in zip(grouped.split(_BLOCK, 2), blocks):
        if pattern.window is not None:
            bias = bias.masked_fill(distances >= pattern.window, -torch.inf)
        count = bias.shape[1]
        scores = (q.flatten(1, 2) @ k[:, :, :count]).unflatten(1, q.shape[1:3])
        if heads.cap:
            scores = (scores / heads.cap).tanh() * heads.cap
        scores = scores + bias.to(scores)
        if heads.sinks is not None:
            sinks = heads.sinks.to(scores).view(len(k), -1, 1, 1)
            scores = torch.cat([scores, sinks.expand(*scores.shape[:3], 1)], 3)
        shares = scores.softmax(3)[..., :count]
        outputs.append((shares.flatten(1, 2) @ v[:, :count]).unflatten(1, q.shape[1:3]))
    return torch.cat(outputs, 2).flatten(0, 1).transpose(0, 1)
