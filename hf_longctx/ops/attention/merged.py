"""The general case of attention: any mix of boundaries, cached keys, a window, sinks and Self-Extend.

Each part of the keys goes through a fused kernel, and the results are merged by their log-sum-exps. Backward hands each
part the merged ones. As a custom op it hides the boundaries from `torch.compile`.
"""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from hf_longctx.ops.attention import sdpa, tiled, varlen
from hf_longctx.ops.attention.parts import Parts, cut
from hf_longctx.ops.attention.reference import Pattern
from hf_longctx.segments import Segments

_READS_THE_HOST = (torch.Tag.cudagraph_unsafe,)


@torch.library.custom_op("hf_longctx::attention", mutates_args=(), tags=_READS_THE_HOST)
def merged(
    q: Tensor, k: Tensor, v: Tensor, starts: Tensor | None, past: Tensor | None, scale: float, sizes: list[int]
) -> tuple[Tensor, Tensor]:
    """Return the output, (batch, length, heads, d), and the log-sum-exp, (heads, batch, length).

    `sizes` are the whole numbers of a `Pattern`, with 0 for no window. `starts` and `past` are best given on the host.
    """
    return kernels_for(v).forward(q, k, v, _parts(q, k, starts, past, sizes), scale)


def _backward(
    grad: Tensor, saved: list[Tensor], starts: Tensor | None, past: Tensor | None, scale: float, sizes: list[int]
) -> list[Tensor]:
    """`saved` is q, k, v, the output and the log-sum-exp."""
    q, k, v = saved[:3]
    found = kernels_for(v).backward(grad, *saved, _parts(q, k, starts, past, sizes), scale)
    return [gradient.transpose(1, 2).to(t.dtype).contiguous() for gradient, t in zip(found, saved)]


def kernels_for(v: Tensor) -> ModuleType:
    return varlen if sdpa.has_flash(v) else tiled


def _parts(q: Tensor, k: Tensor, starts: Tensor | None, past: Tensor | None, sizes: list[int]) -> Parts:
    (batch, _, length, _), (window, *others) = q.shape, sizes
    return cut(Segments(batch, length, starts, past=past), k.shape[2] - length, Pattern(1, window or None, *others))


def _remember(ctx: Any, inputs: tuple[object, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output, *inputs[3:5])
    ctx.mark_non_differentiable(output[1])
    ctx.settings = inputs[5:]


@torch.autograd.function.once_differentiable
def _differentiate(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    *saved, starts, past = ctx.saved_tensors
    # Only tracing needs the op. Inside one, `vjp` fails under a dispatch mode such as FlopCounterMode.
    backward = _backward if type(grad) is Tensor else _backward_op
    return *(t.transpose(1, 2) for t in backward(grad, saved, starts, past, *ctx.settings)), None, None, None, None


_backward_op = torch.library.custom_op(
    "hf_longctx::attention_backward", _backward, mutates_args=(), tags=_READS_THE_HOST
)
_backward_op.register_fake(lambda grad, saved, *_: [t.new_empty(t.transpose(1, 2).shape) for t in saved[:3]])
merged.register_fake(lambda q, k, v, *_: tiled.empty_results(q, v))
merged.register_autograd(_differentiate, setup_context=_remember)
