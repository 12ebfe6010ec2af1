"""LFM2's mixer: a short convolution between two gates. Its state is the convolution's last inputs."""

from dataclasses import dataclass

from torch import Tensor, nn

from hf_longctx.layers.contract import Context, MixerSpec, Part, Shapes, State, check_positive
from hf_longctx.layers.cost import Activations
from hf_longctx.layers.init import projection
from hf_longctx.layers.mixers.conv import CausalConv
from hf_longctx.ops.linear import project


@dataclass(frozen=True, kw_only=True)
class ShortConvSpec(MixerSpec):
    title, term = "Short convolution", "convolution projections"
    short_conv_kernel: int
    short_conv_bias: bool

    def __post_init__(self) -> None:
        check_positive(self, "short_conv_kernel")

    def build(self) -> Part:
        return ShortConv(self)

    def state_shapes(self, tokens: int) -> Shapes:
        return {"conv": (self.short_conv_kernel - 1, self.hidden_size)}

    def activations(self, itemsize: int, on_cpu: bool) -> Activations:
        return Activations(7 * self.hidden_size * itemsize, 3 * self.hidden_size * itemsize)

    def halo(self) -> int:
        return self.short_conv_kernel


class ShortConv(Part):
    def __init__(self, spec: ShortConvSpec) -> None:
        super().__init__()
        width, bias = spec.hidden_size, spec.short_conv_bias
        self.in_proj = nn.Linear(width, 3 * width, bias=bias)
        self.conv1d = CausalConv(width, spec.short_conv_kernel, bias=bias, silu=False)
        self.out_proj = projection(width, width, bias, "output")

    def forward(self, hidden: Tensor, context: Context, state: State) -> tuple[Tensor, State]:
        in_gate, out_gate, x = project(hidden, self.in_proj)[0].chunk(3, -1)
        y, conv_state = self.conv1d(in_gate * x, context, state.get("conv"))
        return project(out_gate * y, self.out_proj)[0], {"conv": conv_state}
