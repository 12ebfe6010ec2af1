"""torch's `scaled_dot_product_attention`, called so that it never falls back to the full matrix of scores."""

import torch
import torch.nn.functional as F
from torch import Tensor

_BUILT_WITH_FLASH = torch.backends.cuda.is_flash_attention_available() and not torch.version.hip


def has_flash(x: Tensor) -> bool:
    """Whether the flash kernel takes heads like x, which is (..., d)."""
    return (
        _BUILT_WITH_FLASH
        and x.is_cuda
        and x.dtype in (torch.float16, torch.bfloat16)
        and x.shape[-1] % 8 == 0
        and x.shape[-1] <= 256
        and torch.cuda.get_device_capability(x.device)[0] >= 8
    )


def sdpa(q: Tensor, k: Tensor, v: Tensor, scale: float, *, causal: bool = False, mask: Tensor | None = None) -> Tensor:
    """(batch, heads, length, d). CUDA's kernel for float32, for masks and for older cards cannot share key heads."""
    repeats = q.shape[1] // k.shape[1]
    if repeats > 1 and not (q.is_cpu or (mask is None and has_flash(q))):
        k, v = k.repeat_interleave(repeats, 1), v.repeat_interleave(repeats, 1)
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=True)
