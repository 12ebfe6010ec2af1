"""The place of the mixer in a layer that is a feed-forward part alone, as some of Nemotron-H's are."""

from dataclasses import dataclass

from hf_longctx.layers.contract import MixerSpec, Shapes
from hf_longctx.layers.cost import Activations


@dataclass(frozen=True, kw_only=True)
class NoMixerSpec(MixerSpec):
    title, term = "Feed-forward", ""

    def build(self) -> None:
        return None

    def state_shapes(self, tokens: int) -> Shapes:
        return {}

    def activations(self, itemsize: int, on_cpu: bool) -> Activations:
        return Activations(0, 0)

    def halo(self) -> int:
        return 0

    def rollback_obstacle(self) -> None:
        return None
