"""A kind of stage in one file. Run as a program, it registers the stage and runs each command line that it is given."""

import contextlib
import sys
from typing import NamedTuple

import torch
from pydantic import Field

from hf_longctx.cli import main
from hf_longctx.models.decoder import Decoder
from hf_longctx.training.edits.edit import Edit
from hf_longctx.training.engine.phases import Phase
from hf_longctx.training.stages import STAGES
from hf_longctx.training.stages.base.stage import Stage


class Gains(Edit):
    """Scales each feature that the first layer's MLP writes."""

    def attach(self, model):
        linear, self.is_on = Decoder(model).layers()[0].mlp.down_proj, True
        linear.gains = torch.nn.Parameter(torch.ones(linear.out_features, device=linear.weight.device))
        self.hook = linear.register_forward_hook(lambda own, _, out: out * own.gains if self.is_on else out)
        return model

    @contextlib.contextmanager
    def disabled(self, edited):
        self.is_on = False
        yield
        self.is_on = True

    @torch.no_grad()
    def merge(self, edited):
        linear = Decoder(edited).layers()[0].mlp.down_proj
        linear.weight *= linear.gains[:, None]
        linear.bias *= linear.gains
        return self.remove(edited)

    def remove(self, edited):
        self.hook.remove()
        del Decoder(edited).layers()[0].mlp.down_proj.gains
        return edited


class Example(NamedTuple):
    ids: list[int]


def toy_phases(documents, pull, steps):
    """Two phases on one edit, which learn the text and stay near the teacher."""
    edit = Gains()
    examples = [Example(row["input_ids"][begin : begin + 12]) for row in documents for begin in (0, 20, 40)]

    def loss(model, batch):
        decoder, ids = Decoder(model), torch.tensor([example.ids for example in batch], device=model.device)
        with torch.no_grad(), edit.disabled(model):
            teacher = decoder.hidden({"input_ids": ids})
        hidden = decoder.hidden({"input_ids": ids})
        text = -decoder.logprobs(hidden[:, :-1], ids[:, 1:]).mean()
        drift = (hidden - teacher).square().mean()
        return {"loss": text + pull * drift, "text": text, "drift": drift}

    def optimizer(model, args):
        return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], args.learning_rate, momentum=0.5)

    for rate in (1.0, 0.5):
        yield Phase(examples, loss, edit, optimizer, lambda step, rate=rate: rate, {"max_steps": steps})


class Toy(Stage):
    pull: float = Field(1.0, ge=0, description="How strongly the teacher holds the model.")

    def default_arguments(self):
        return {"learning_rate": 0.5, "max_steps": 3}

    def phases(self, work):
        return toy_phases(work.data.parts[0], self.pull, work.args.max_steps)


if __name__ == "__main__":
    STAGES["toy"] = Toy
    for line in sys.argv[1:]:
        try:
            main(line.split())
        except SystemExit as stop:
            assert not stop.code
