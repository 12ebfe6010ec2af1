"""The gated delta rule in plain torch, for any device. `cpu.py` has the formulas of a chunk.

All that does not depend on the state is computed for many chunks at once, which leaves a GPU few launches for each.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_longctx.ops.delta_rule.reference import DeltaArgs, queries_and_keys, reference
from hf_longctx.ops.tensors import in_pieces, widen

_CHUNK = 64
PIECE = 16 * _CHUNK


def portable(a: DeltaArgs) -> tuple[Tensor, Tensor]:
    if a.v.shape[1] == 1:
        return reference(a)
    return in_pieces(_piece, a, ("v", "q", "k", "g", "beta", "starts"), PIECE)


def _in_chunks(x: Tensor) -> Tensor:
    """(batch, length, heads, d) → (chunks, batch, heads, tokens, d). Zeros fill the last, and leave the state alone."""
    return F.pad(x, (0, 0, 0, 0, 0, -x.shape[1] % _CHUNK)).unflatten(1, (-1, _CHUNK)).permute(1, 0, 3, 2, 4)


def _decays(g: Tensor, starts: Tensor | None) -> tuple[Tensor, Tensor]:
    """What is left of token s at token t, as [t, s], and of the entering state at token t. g is in chunks."""
    document = torch.zeros_like(g) if starts is None else _in_chunks(starts[..., None, None].to(g.dtype)).cumsum(3)
    # Each span is summed by itself. A difference of two running sums would lose a slow decay after a fast one.
    between = g.expand(-1, -1, -1, -1, _CHUNK).tril(-1).cumsum(3).exp()
    return between * (document == document.mT).tril(), g.cumsum(3).exp() * (document == 0)


def _piece(a: DeltaArgs) -> tuple[Tensor, Tensor]:
    per_token = *queries_and_keys(a), widen(a.v), widen(a.g)[..., None], widen(a.beta)[..., None]
    q, k, v, g, beta = map(_in_chunks, per_token)
    decay, entering = _decays(g, a.starts)
    # The updates are linear in the entering state S: U = own − reading @ S.
    overlaps, sides = (beta * (k @ k.mT) * decay).tril(-1), beta * torch.cat([v, entering * k], -1)
    solved = torch.linalg.solve_triangular(overlaps, sides, upper=False, unitriangular=True)
    own, reading = solved.split([v.shape[-1], k.shape[-1]], -1)
    writing = k.mT * decay[..., -1:, :]

    S = v.new_zeros(*k.shape[1:3], k.shape[-1], v.shape[-1]) if a.state is None else widen(a.state)
    states, updates = [], []
    for own_part, reads, writes, kept in zip(own, reading, writing, entering[..., -1:, :]):
        states.append(S)
        updates.append(own_part - reads @ S)
        S = kept * S + writes @ updates[-1]
    y = (entering * q) @ torch.stack(states) + (q @ k.mT * decay) @ torch.stack(updates)
    return y.permute(1, 0, 3, 2, 4).flatten(1, 2)[:, : a.v.shape[1]].to(a.v.dtype), S
