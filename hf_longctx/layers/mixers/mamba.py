"""What the two Mamba mixers share. The state of each is its convolution's last inputs and its scan's state."""

import math
from dataclasses import dataclass

from hf_longctx.layers.contract import MixerSpec
from hf_longctx.layers.cost import Step


@dataclass(frozen=True, kw_only=True)
class MambaSpec(MixerSpec):
    term = "Mamba projections"
    undecayed = ("A_log", "D")  # decay would pull the time scales and the skip connection towards nothing
    float32_states = ("scan",)
    norm_eps: float
    mamba_channels: int
    mamba_conv_kernel: int
    mamba_bias: bool
    mamba_conv_bias: bool

    def halo(self) -> int:
        return self.mamba_conv_kernel

    def work(self, length: int) -> Step | None:
        """The scan updates and reads each element of its state."""
        return Step.per_token("scan", "scan", length, self.mamba_channels, 2 * math.prod(self.state_shapes(0)["scan"]))
