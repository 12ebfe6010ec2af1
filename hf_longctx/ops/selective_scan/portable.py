"""The selective scan in plain torch, for any device: a parallel prefix scan over short pieces."""

import torch
from torch import Tensor

from hf_longctx.ops.selective_scan.reference import ScanArgs, finish, terms
from hf_longctx.ops.tensors import in_pieces

_PIECE = 64


def portable(a: ScanArgs) -> tuple[Tensor, Tensor]:
    return in_pieces(_piece, a, ("u", "delta", "B", "C", "z", "starts"), _PIECE)


def _piece(a: ScanArgs) -> tuple[Tensor, Tensor]:
    decay, h, readout = terms(a)
    reach = 1  # each token holds the recurrence over its last `reach` tokens
    while reach < h.shape[1]:
        h = torch.cat([h[:, :reach], h[:, reach:] + decay[:, reach:] * h[:, :-reach]], 1)
        decay = torch.cat([decay[:, :reach], decay[:, reach:] * decay[:, :-reach]], 1)
        reach *= 2
    if a.state is not None:
        h = h + decay * a.state[:, None]
    return finish(a, (readout * h).sum(-1)), h[:, -1].clone()
