"""The gated delta rule (Yang, Kautz and Hatamizadeh, 2024), one token at a time."""

from typing import NamedTuple

import torch
from torch import Tensor

from hf_longctx.ops.tensors import widen

EPS = 1e-6  # under the root of the norms of q and k


class DeltaArgs(NamedTuple):
    v: Tensor  # (batch, length, heads, V)
    q: Tensor  # (batch, length, groups, K), before it is normalised
    k: Tensor  # like q
    g: Tensor  # (batch, length, heads): the log of the decay, not positive
    beta: Tensor  # (batch, length, heads): how much of a key's old value is replaced
    state: Tensor | None = None  # (batch, heads, K, V)
    starts: Tensor | None = None  # (batch, length) bool: the state is zeroed before this token


def queries_and_keys(a: DeltaArgs) -> tuple[Tensor, Tensor]:
    """q and k for each head, in at least float32. Keys have a length of 1, and queries of 1 / √K."""
    q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + EPS) for x in (widen(a.q), widen(a.k)))
    repeats = a.v.shape[2] // q.shape[2]
    return q.repeat_interleave(repeats, 2) * q.shape[3] ** -0.5, k.repeat_interleave(repeats, 2)


def reference(a: DeltaArgs) -> tuple[Tensor, Tensor]:
    (q, k), v, decay = queries_and_keys(a), widen(a.v), widen(a.g).exp()
    if a.starts is not None:
        decay = decay.masked_fill(a.starts[..., None], 0)
    S = v.new_zeros(len(v), *k.shape[2:], v.shape[3]) if a.state is None else a.state
    ys = []
    for t in range(v.shape[1]):
        S = decay[:, t, :, None, None] * S
        error = v[:, t] - (k[:, t, :, :, None] * S).sum(2)
        S = S + k[:, t, :, :, None] * (a.beta[:, t, :, None] * error)[:, :, None]
        ys.append((q[:, t, :, :, None] * S).sum(2))
    return torch.stack(ys, 1).to(a.v.dtype), S
