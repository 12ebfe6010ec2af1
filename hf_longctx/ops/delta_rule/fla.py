"""The gated delta rule through flash-linear-attention's kernels, which bring their own gradients."""

import torch
import torch.nn.functional as F
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from torch import Tensor

from hf_longctx.ops.delta_rule.reference import DeltaArgs


def run(a: DeltaArgs) -> tuple[Tensor, Tensor]:
    """It takes documents only laid end to end in one row, each with a first and a last state of its own."""
    if a.starts is None:
        return _call(a, a.state, None)
    begins = F.pad(a.starts[:, 1:], (1, 0), value=True)
    offsets = F.pad(begins.flatten(), (0, 1), value=True).nonzero()[:, 0]
    counts = begins.sum(1)
    last = counts.cumsum(0) - 1  # each row's last document
    states = None
    if a.state is not None:
        entering = a.state.masked_fill(a.starts[:, 0, None, None, None], 0)
        states = entering.new_zeros(len(offsets) - 1, *entering.shape[1:]).index_copy(0, last - counts + 1, entering)
    v, q, k, g, beta = (x.flatten(0, 1)[None] for x in a[:5])
    y, states = _call(DeltaArgs(v, q, k, g, beta), states, offsets)
    return y.view(a.v.shape), states[last]


def _call(a: DeltaArgs, states: Tensor | None, offsets: Tensor | None) -> tuple[Tensor, Tensor]:
    q, k = a.q.to(a.v.dtype), a.k.to(a.v.dtype)
    options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True, "cu_seqlens": offsets}
    with torch.autocast(a.v.device.type, enabled=False):
        return chunk_gated_delta_rule(q, k, a.v, a.g, a.beta, initial_state=states, **options)
