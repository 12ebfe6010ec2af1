"""Falcon-H1's mixer: attention and Mamba-2 side by side. Their outputs are added, and their states kept together."""

from dataclasses import dataclass, fields
from typing import TypeVar

from torch import Tensor

from hf_longctx.layers.contract import PER_TOKEN, Context, MixerSpec, Part, Shapes, Spec, State, scaled
from hf_longctx.layers.cost import Activations
from hf_longctx.layers.mixers.attention import AttentionSpec
from hf_longctx.layers.mixers.mamba2 import Mamba2Spec
from hf_longctx.messages import InputError

Half = TypeVar("Half", bound=MixerSpec)


@dataclass(frozen=True, kw_only=True)
class ParallelSpec(AttentionSpec, Mamba2Spec):
    """It has the fields of both halves, and lays out the static cache as attention does."""

    title = "Parallel attention and Mamba-2"
    attention_in_multiplier: float
    attention_out_multiplier: float
    mamba_in_multiplier: float
    mamba_out_multiplier: float

    def __post_init__(self) -> None:
        if self.attention_conv_kernel:
            raise InputError("A parallel layer takes no attention_conv_kernel.")
        self.halves()  # each checks its own fields

    def halves(self) -> tuple[AttentionSpec, Mamba2Spec]:
        return self._as(AttentionSpec), self._as(Mamba2Spec)

    def _as(self, kind: type[Half]) -> Half:
        return kind(**{field.name: getattr(self, field.name) for field in fields(kind)})

    def build(self) -> Part:
        return Parallel(self)

    def inner(self) -> dict[str, Spec]:
        return dict(zip(("attention", "mamba2"), self.halves()))

    def state_shapes(self, tokens: int) -> Shapes:
        return {name: shape for half in self.halves() for name, shape in half.state_shapes(tokens).items()}

    def activations(self, itemsize: int, on_cpu: bool) -> Activations:
        first, second = (half.activations(itemsize, on_cpu) for half in self.halves())
        return Activations(first.kept + second.kept, max(first.added, second.added))

    def work(self, length: int) -> None:
        return None

    def halo(self) -> int:
        return self.mamba_conv_kernel

    def rollback_obstacle(self) -> str | None:
        return Mamba2Spec.rollback_obstacle(self)

    def recurrent(self, state: State) -> State:
        return _recurrent(state)


class Parallel(Part):
    def __init__(self, spec: ParallelSpec) -> None:
        super().__init__()
        self.attention, self.mamba2 = (half.build() for half in spec.halves())
        self.attention_in, self.attention_out = spec.attention_in_multiplier, spec.attention_out_multiplier
        self.mamba_in, self.mamba_out = spec.mamba_in_multiplier, spec.mamba_out_multiplier

    def forward(self, hidden: Tensor, context: Context, state: State) -> tuple[Tensor, State]:
        cached = {name: t for name, t in state.items() if name in PER_TOKEN}
        attended, cached = self.attention(scaled(hidden, self.attention_in), context, cached)
        scanned, recurrent = self.mamba2(scaled(hidden, self.mamba_in), context, _recurrent(state))
        return scaled(attended, self.attention_out) + scaled(scanned, self.mamba_out), cached | recurrent


def _recurrent(state: State) -> State:
    return {name: t for name, t in state.items() if name not in PER_TOKEN}
