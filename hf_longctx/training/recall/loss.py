"""The loss of recall training. The teacher is the model itself, without the gains and under its original RoPE."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_longctx.models.decoder import Decoder, evaluating, input_device
from hf_longctx.models.extension import Fields, fields_set
from hf_longctx.training.recall.gains import HeadGains
from hf_longctx.training.recall.practice import Row
from hf_longctx.training.recall.precision import products
from hf_longctx.training.recall.reading import NOTHING_STORED, Stored, read_spread

# On short text the student could equal the teacher, and so it is held hardest there.
WEIGHTS = {"answers": 1.0, "far_text": 8.0, "short_text": 24.0}


@dataclass
class RecallLoss:
    """The KL divergence from the teacher and, in a long row, the cross-entropy of the true answers."""

    gains: HeadGains
    original: Fields  # of the teacher's config
    stored: Stored = NOTHING_STORED
    in_bfloat16: bool = False  # whether a CPU multiplies in that type

    def __call__(self, model: PreTrainedModel, rows: Sequence[Row]) -> dict[str, Tensor]:
        return self.against(model, rows, [self.taught(model, row) for row in rows])

    def products(self) -> AbstractContextManager[object]:
        return products(self.in_bfloat16)

    def taught(self, model: PreTrainedModel, row: Row) -> Tensor:
        """The teacher's last hidden states at the row's held places."""
        ids, as_original = torch.tensor([row.ids], device=input_device(model)), fields_set(model.config, self.original)
        with evaluating(model), self.gains.disabled(model), as_original, self.products():
            return Decoder(model).hidden({"input_ids": ids})[0, row.held]

    def against(self, model: PreTrainedModel, rows: Sequence[Row], taught: Sequence[Tensor]) -> dict[str, Tensor]:
        """The mean loss of the rows, and the mean of each part among the rows that have it."""
        with self.products():
            parts = [self._parts(model, row, states) for row, states in zip(rows, taught)]
        found = {name: [own[name] for own in parts if name in own] for name in WEIGHTS}
        total = torch.stack([WEIGHTS[name] * loss for name, losses in found.items() for loss in losses]).sum()
        return {"loss": total / len(rows)} | {name: torch.stack(own).mean() for name, own in found.items() if own}

    def _parts(self, model: PreTrainedModel, row: Row, taught: Tensor) -> dict[str, Tensor]:
        decoder = Decoder(model)
        hidden = read_spread(model, row, self.stored)
        divergence = decoder.divergence(hidden[row.held], decoder.prediction(taught)).sum() / max(len(row.held), 1)
        if not row.has_gaps:
            return {"short_text": divergence}
        if not row.answering:
            return {"far_text": divergence}
        answers = torch.tensor(row.answers, device=hidden.device)
        return {"far_text": divergence, "answers": -decoder.logprobs(hidden[row.answering], answers).mean()}
