"""Attention for rows that all go on from one text, whose keys are read once for all of them. It has no gradient."""

from torch import Tensor

from hf_longctx.ops.attention import flash, sdpa
from hf_longctx.ops.attention.merged import kernels_for
from hf_longctx.ops.attention.parts import Kind, Part, cut
from hf_longctx.ops.attention.reference import Pattern
from hf_longctx.segments import Segments


def can_share(v: Tensor, pattern: Pattern) -> bool:
    """Whether each query sees the whole text alike, and there is a kernel that gives the log-sum-exp to merge by."""
    return pattern.window is None and not pattern.neighbors and (v.is_cpu or sdpa.has_flash(v))


def attention_after(
    keys: Tensor, values: Tensor, q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float
) -> Tensor:
    """Like `attention`, but each query also sees all of `keys` and `values`, which are (1, kv_heads, tokens, d)."""
    (batch, heads, length, width), forward = q.shape, kernels_for(v).forward
    parts = segments.once("own parts", lambda: cut(segments, k.shape[2] - length, Pattern(scale)))
    out, lse = forward(q, k, v, parts, scale)
    out, lse = out.flatten(0, 1), lse.flatten(1).T  # tokens first

    padding = segments.padding()
    real = slice(None) if padding is None else ~padding.flatten()
    queries = flash.flat(q)[real].transpose(0, 1).reshape(1, keys.shape[1], -1, width)  # a group's heads end to end
    everything = {Kind(far=False, causal=False): [Part(0, range(queries.shape[2]), range(keys.shape[2]))]}
    shared, shared_lse = forward(queries, keys, values, everything, scale)
    shared, shared_lse = shared[0].transpose(0, 1).reshape(heads, -1, width), shared_lse.reshape(heads, -1)
    out[real] = flash.merge([(shared.transpose(0, 1), shared_lse.T), (out[real], lse[real])])[0]
    return out.unflatten(0, (batch, length)).transpose(1, 2)
