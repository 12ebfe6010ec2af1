"""The short depthwise convolution of a Mamba layer, with SiLU."""

from torch import Tensor

from hf_longctx.ops.backend import Backend, is_cpu_step, step_kernels
from hf_longctx.ops.causal_conv.reference import ConvArgs, reference
from hf_longctx.ops.kernel_op import KernelOp, Outputs
from hf_longctx.ops.tensors import check_shapes


def causal_conv(a: ConvArgs, backend: Backend | None = None) -> tuple[Tensor, Tensor]:
    """Returns the output and the new state: the last inputs, zero where they are an earlier document's.

    No document may start in a row's padding.
    """
    is_plain = a.state is not None and a.starts is None and a.lengths is None
    if backend is None and is_plain and is_cpu_step(a.x, a.weight):
        return step_kernels().conv_step(a.x, a.weight, a.bias, a.silu, a.state)
    (batch, length, channels), taps = a.x.shape, a.weight.shape[-1]
    check_shapes(a, weight=(channels, taps), bias=(channels,), state=(batch, taps - 1, channels))
    check_shapes(a, starts=(batch, length), lengths=(batch,))
    y, state = op(a, backend)
    return y, state


def outputs(a: ConvArgs) -> Outputs:
    batch, _, channels = a.x.shape
    return a.x.new_empty(a.x.shape), a.x.new_empty((batch, a.weight.shape[1] - 1, channels))


op = KernelOp("causal_conv", ConvArgs, results=2, outputs=outputs, reference=reference, portable=reference)
