"""The edit that sets a new mixer, the student, beside a layer's attention, its teacher."""

import contextlib
import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_longctx.layers.contract import Context, State
from hf_longctx.layers.mixers.attention import Attention
from hf_longctx.models.config import BackboneConfig
from hf_longctx.models.decoder import Decoder
from hf_longctx.training.edits.edit import Edit
from hf_longctx.training.hybrid.forms import assemble
from hf_longctx.training.hybrid.tied import TiedMamba


class Student(nn.Module):
    """A new mixer. It reads whitened inputs, on which it learns several times as fast."""

    whitening: Tensor

    def __init__(self, mixer: nn.Module, whitening: Tensor, config: BackboneConfig) -> None:
        """`config` is that of a hybrid which has this mixer in the student's layer."""
        super().__init__()
        self.mixer = mixer
        self.pattern_of = config.attention_pattern
        self.register_buffer("whitening", whitening, persistent=False)

    def forward(self, hidden: Tensor, context: Context, state: State) -> tuple[Tensor, State]:
        output, state = self.mixer(hidden.float() @ self.whitening, replace(context, pattern_of=self.pattern_of), state)
        return output.to(hidden.dtype), state

    @torch.no_grad()
    def plain(self) -> nn.Module:
        """A copy of the mixer, in its stock form, that reads the inputs as they come."""
        mixer = self.mixer.untied() if isinstance(self.mixer, TiedMamba) else copy.deepcopy(self.mixer)
        for projection in input_projections(mixer):
            projection.weight.copy_(projection.weight @ self.whitening)
        return mixer


def input_projections(mixer: nn.Module) -> list[nn.Linear]:
    return [part for part in mixer.children() if isinstance(part, nn.Linear) and part is not output_projection(mixer)]


def output_projection(mixer: nn.Module) -> nn.Linear:
    return cast(nn.Linear, mixer.o_proj if isinstance(mixer, Attention) else mixer.out_proj)


class Switch(nn.Module):
    """Takes the place of a layer's mixer, and runs either the teacher or the student."""

    def __init__(self, teacher: nn.Module, student: Student) -> None:
        super().__init__()
        self.teacher = teacher
        self.student = student
        self.is_on = True

    def forward(self, hidden: Tensor, context: Context, state: State) -> tuple[Tensor, State]:
        return (self.student if self.is_on else self.teacher)(hidden, context, state)


class Students(Edit):
    """Gives some layers a student. Merging builds a new model, the hybrid, and leaves the decoder as it came."""

    def __init__(
        self, students: Mapping[int, Student], config_for: Callable[[BackboneConfig, Collection[int]], BackboneConfig]
    ) -> None:
        """`config_for` makes the hybrid's config from the decoder's and the layers that have a student."""
        self.students = students
        self.config_for = config_for
        self.switches: dict[int, Switch] = {}

    def attach(self, model: PreTrainedModel) -> PreTrainedModel:
        layers, teachers = Decoder(model).backbone.layers, Decoder(model).mixers()
        self.switches = {index: Switch(teachers[index], student) for index, student in self.students.items()}
        for index, switch in self.switches.items():
            layers[index].mixer = switch
        return model

    @contextlib.contextmanager
    def only(self, layers: Collection[int]) -> Iterator[None]:
        """Run the students of just these layers for a block."""
        for index, switch in self.switches.items():
            switch.is_on = index in layers
        try:
            yield
        finally:
            for switch in self.switches.values():
                switch.is_on = True

    def disabled(self, edited: PreTrainedModel) -> contextlib.AbstractContextManager[None]:
        return self.only(())

    def merge(self, edited: PreTrainedModel) -> PreTrainedModel:
        mixers = {index: student.plain() for index, student in self.students.items()}
        return assemble(self.remove(edited), self.config_for(edited.config, list(mixers)), mixers)

    def remove(self, edited: PreTrainedModel) -> PreTrainedModel:
        for index, switch in self.switches.items():
            Decoder(edited).backbone.layers[index].mixer = switch.teacher
        return edited
