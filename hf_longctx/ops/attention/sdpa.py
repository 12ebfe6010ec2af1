"""torch's fused attention, called so that it never falls back to the full matrix of scores."""

import inspect

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from hf_longctx.ops.attention.reference import Pattern

_VARLEN_SHARES_HEADS = "enable_gqa" in inspect.signature(varlen_attn).parameters  # not in torch 2.11


def has_flash(q: Tensor) -> bool:
    return (
        q.is_cuda
        and q.dtype in (torch.float16, torch.bfloat16)
        and q.shape[-1] % 8 == 0
        and q.shape[-1] <= 256
        and torch.cuda.get_device_capability(q.device)[0] >= 8
    )


def sdpa(q: Tensor, k: Tensor, v: Tensor, scale: float, *, causal: bool = False, mask: Tensor | None = None) -> Tensor:
    """(batch, heads, length, d). Of CUDA's kernels only flash shares key heads, and flash takes no mask."""
    if not (q.is_cpu or (mask is None and has_flash(q))):
        k, v = _repeat_heads(q, k, v)
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=True)


def varlen(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, longest: int, pattern: Pattern) -> Tensor:
    """(tokens, heads, d): every document in one kernel launch."""
    window = (-1 if pattern.window is None else pattern.window - 1, 0)
    options: dict = {"scale": pattern.scale, "window_size": window}
    if _VARLEN_SHARES_HEADS:
        options["enable_gqa"] = True
    else:
        k, v = _repeat_heads(q, k, v)
    out = varlen_attn(q, k, v, offsets, offsets, longest, longest, **options)
    assert isinstance(out, Tensor)
    return out


def _repeat_heads(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    repeats = q.shape[1] // k.shape[1]
    return (k, v) if repeats == 1 else (k.repeat_interleave(repeats, 1), v.repeat_interleave(repeats, 1))
