"""What the two parts of a layer, its mixer and its feed-forward part, take and return.

Each kind of part has a module, which computes, and a spec, which answers all that the rest of the package asks about
it. A spec's fields have the names of the config's fields, and the config fills them in.
docs/contributors/adding.md has an example.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from hf_longctx.layers.cost import Activations, Step
from hf_longctx.layers.rope import Rotation
from hf_longctx.messages import InputError
from hf_longctx.ops.attention.reference import Pattern
from hf_longctx.parallel.split import Split
from hf_longctx.segments import Segments

State = dict[str, Tensor]  # batch first, and empty before the first token
PER_TOKEN = ("keys", "values")  # a state's entries of these names are (batch, heads, tokens, d)
Shapes = dict[str, tuple[int, ...]]
AttentionKernel = Callable[[Tensor, Tensor, Tensor, Segments, Pattern], Tensor]


class Heads(NamedTuple):
    """What one layer's attention works on, in any family. The tensors are (batch, heads, length, d), after RoPE."""

    module: nn.Module
    q: Tensor
    k: Tensor
    v: Tensor
    pattern: Pattern
    cap: float | None = None  # on the scores
    sinks: Tensor | None = None  # (heads,): a score that joins each softmax, and has no value


# Takes the place of attention in a pass that is given it as `attend`. Its result is (batch, length, heads, d).
Attend = Callable[[Heads], Tensor]


@dataclass
class Context:
    """What one forward pass gives to every layer. It has all that `extend_context` may change after they are built."""

    segments: Segments
    pattern_of: Callable[[int], Pattern]  # by a layer's index
    attention_kernel: AttentionKernel
    rotation: Rotation | None = None
    far_rotations: tuple[Rotation, Rotation] | None = None  # of the queries and the keys, for Self-Extend
    window_rotation: Rotation | None = None  # the same two for the layers that have a window
    sink_rotations: tuple[Rotation, Rotation] | None = None
    split: Split | None = None  # set if this rank holds only a stretch of the rows
    in_place: bool = False  # a step on the static cache: keys and values are written into the state that is given
    balances: bool = False  # whether the pass gives the routers' loss
    attend: Attend | None = None

    def to(self, device: torch.device) -> "Context":
        segments = self.segments.to(device)
        return self if segments is self.segments else replace(self, segments=segments)


class Part(nn.Module):
    """The module of a mixer or of a feed-forward part."""

    def reset_parameters(self) -> None:
        """Initialise the parameters that this module holds itself. Its linear layers, norms and so on do their own."""
        if list(self.parameters(recurse=False)):
            raise NotImplementedError(f"{type(self).__name__} has parameters of its own, so it needs reset_parameters.")


@dataclass(frozen=True, kw_only=True)
class Spec(ABC):
    """Describes a part. Its `__post_init__` raises an `InputError` that names any field that is wrong."""

    term: ClassVar[str]  # what the planner calls the cost of its linear layers
    undecayed: ClassVar[tuple[str, ...]] = ()  # its own parameters that take no weight decay
    hidden_size: int

    @abstractmethod
    def build(self) -> Part | None: ...

    @abstractmethod
    def activations(self, itemsize: int, on_cpu: bool) -> Activations: ...

    def inner(self) -> dict[str, "Spec"]:
        """The specs of the parts inside its module, by their names there. Each answers for its own `work`."""
        return {}

    def work(self, length: int) -> Step | None:
        """What the module computes for one row, apart from its linear layers and convolutions."""
        return None


@dataclass(frozen=True, kw_only=True)
class MixerSpec(Spec):
    """Its module is called as `mixer(hidden, context, state)`, and returns its output and its new state.

    Both are differentiable, and the arguments stay unchanged unless `context.in_place` is set. Packing, decoding and
    training in chunks are therefore one code path. The defaults here suit a recurrent mixer.
    """

    title: ClassVar[str]  # its name in prose
    attends: ClassVar[bool] = False  # whether it keeps keys and values, and so takes RoPE and windows
    float32_states: ClassVar[tuple[str, ...]] = ()  # the others have the type of the activations

    @abstractmethod
    def state_shapes(self, tokens: int) -> Shapes:
        """The shapes of one row's state after that many tokens."""

    def halo(self) -> int | None:
        """The fewest tokens of a row that each rank must hold, or None if the module cannot use `context.split`."""
        return None

    def rollback_obstacle(self) -> str | None:
        """What keeps the last tokens from being dropped from the state again, if anything does."""
        return "a recurrent state"

    def recurrent(self, state: State) -> State:
        """What `carry_state` passes on from one row's state to the next row."""
        return {} if self.attends else state

    def to_buffers(self, state: State, past: Tensor, room: int) -> State:
        """The state in tensors of its own, whose shapes hold for `room` tokens. Each row has read `past` tokens."""
        return {name: t.detach().clone(memory_format=torch.contiguous_format) for name, t in state.items()}

    def from_buffers(self, state: State, past: Tensor, seen: int) -> State:
        """The inverse of `to_buffers`, after `seen` columns."""
        return state


@dataclass(frozen=True, kw_only=True)
class FeedForwardSpec(Spec):
    """Its module takes the hidden states, and returns its output and its routing, (batch, length, ...), or None."""

    routes: ClassVar[bool] = False  # a part that does not route treats each token alone, so it can run in tiles

    @abstractmethod
    def build(self) -> Part: ...

    @abstractmethod
    def weights(self) -> int:
        """The number of elements in its matrices."""

    def router_loss(self, routing: Tensor, padding: Tensor | None) -> Tensor:
        """The loss at each token, (batch, length), from the sum of all layers' routings. By default it is that sum."""
        return routing


def scaled(x: Tensor, multiplier: float) -> Tensor:
    return x if multiplier == 1 else x * multiplier


def check_positive(fields: object, *names: str) -> None:
    """Refuse the first of these attributes that is set and not above 0."""
    for name in names:
        if (value := getattr(fields, name)) is not None and value <= 0:
            raise InputError(f"{name} must be positive, not {value}.")
