"""The cache behind `cache_implementation="static"`: buffers of fixed shape, which a decoding step updates in place.

It reads a prompt as the ordinary cache does, and `fix` then moves the states into the buffers. Anything that is not
a step, such as a further prompt, first moves them back. So only the step itself has code of its own.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache

from hf_longctx.layers.contract import State
from hf_longctx.messages import InputError
from hf_longctx.models.config import BackboneConfig
from hf_longctx.models.decoding.cache import Progress, StateLayer
from hf_longctx.models.internals import mark_static
from hf_longctx.models.rope import Held
from hf_longctx.segments import Layout

ROOM_STEP = 256  # room comes in multiples of this, so that similar lengths share a shape


@dataclass
class Buffers:
    """What a step reads and writes, all on the device."""

    states: list[State]  # as each mixer's spec lays them out
    seen: Tensor  # () columns so far, padding included
    position: Tensor  # (batch,) of the next token
    past: Tensor  # (batch,) tokens of the open document
    frequencies: Held | None
    room: int  # the columns that fit

    def read(self, index: int) -> State:
        return self.states[index]

    def write(self, index: int, state: State) -> None:
        """Store a layer's recurrent states. Attention has written its keys and values already."""
        for name, value in state.items():
            self.states[index][name].copy_(value)

    def advance(self, layout: Layout) -> None:
        """Count the step, once every layer has run."""
        segments, position = layout.segments, layout.positions[:, 0] + 1
        if segments.starts is not None:
            self.past.masked_fill_(segments.starts[:, 0], 0)
        if segments.lengths is not None:  # a row's token may be padding
            position = torch.where(segments.lengths > 0, position, self.position)
        self.past.add_(1 if segments.lengths is None else segments.lengths)
        self.position.copy_(position)
        self.seen.add_(1)

    def per_row(self) -> list[Tensor]:
        return [self.position, self.past, *(t for state in self.states for t in state.values())]


class StaticStateCache(DynamicCache):
    """Holds the states either in `layers`, as the ordinary cache does, or in `buffers`."""

    is_compileable = True
    is_croppable = False  # or `generate` would run steps ahead, and crop after each

    def __init__(self, config: BackboneConfig, max_length: int) -> None:
        if config.rope_fixed_up_to is not None:
            raise InputError(
                f"The static cache needs fixed RoPE frequencies, and {config.rope['rope_type']!r} changes them with "
                "the length. Leave cache_implementation unset, or extend the model with 'yarn'."
            )
        if config.self_extend:
            raise InputError("The static cache has no form for self_extend. Leave cache_implementation unset.")
        super().__init__()
        self.config, self.max_length = config, max_length
        self.buffers: Buffers | None = None

    def __len__(self) -> int:
        return self.config.num_hidden_layers

    @property
    def is_linear(self) -> list[bool]:
        """False for each layer, so that `generate` asks the model for a mask of fixed shape."""
        return [False] * len(self)

    def for_input(self, inputs: Tensor) -> Buffers | None:
        """The buffers, if `inputs` is a step that can use them. Otherwise the states are left in `layers`."""
        if inputs.shape[1] > 1 or torch.is_grad_enabled():
            self.release()
        elif self.buffers is not None and not _is_recording(inputs):
            self.fix(1)
        return self.buffers

    def fix(self, more: int) -> None:
        """Move the states into buffers with room for `more` further tokens, unless they are in such already."""
        seen = self.get_seq_length()
        if self.buffers is not None and seen + more <= self.buffers.room:
            return
        self.release()
        room = -(-max(seen + more, self.max_length) // ROOM_STEP) * ROOM_STEP
        position, past = self.layers[0].progress.position, self.layers[0].progress.past
        past = torch.full_like(position, seen) if past is None else past.clone()
        # The layers move one at a time, so that only one is ever held twice.
        states = [spec.mixer.to_buffers(self.layers.pop(0).state, past, room) for spec in self.config.layer_specs()]
        frequencies = Held.on(position.device, self.config) if self.config.uses_rope else None
        self.buffers = Buffers(states, position.new_full((), seen), position.clone(), past, frequencies, room)
        for tensor in (self.buffers.seen, *self.buffers.per_row()):
            mark_static(tensor)

    def release(self) -> None:
        """Move the states back into the ordinary form."""
        if self.buffers is None:
            return
        seen, buffers, self.buffers = self.get_seq_length(), self.buffers, None
        progress = Progress(seen, buffers.position, None if bool((buffers.past == seen).all()) else buffers.past)
        for index, state in enumerate(buffers.states):
            state.update(self.config.layer(index).mixer.from_buffers(state, buffers.past, seen))  # frees the buffers
            self.layers.append(StateLayer(state, Progress(seen) if index else progress))

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return super().get_seq_length(layer_idx) if self.buffers is None else int(self.buffers.seen)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.buffers is None:
            super().reorder_cache(beam_idx)
        else:
            for tensor in self.buffers.per_row():
                tensor.copy_(tensor[beam_idx.to(tensor.device)])

    def reset(self) -> None:
        self.buffers = None
        self.layers.clear()

    def crop(self, tokens_to_remove: int) -> None:
        self.release()
        super().crop(tokens_to_remove)

    def batch_select_indices(self, indices: Tensor) -> None:
        self.release()
        super().batch_select_indices(indices)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.release()
        super().batch_repeat_interleave(repeats)


def _is_recording(x: Tensor) -> bool:
    """Whether a graph is being traced or captured, which rules out reading the device."""
    return torch.compiler.is_compiling() or (x.is_cuda and torch.cuda.is_current_stream_capturing())
