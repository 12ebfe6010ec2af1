"""The rows that a hybrid learns on: recall's practice without gaps, and many beginnings of texts."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_longctx.layers.contract import Context
from hf_longctx.models.decoder import Decoder
from hf_longctx.segments import read_layout
from hf_longctx.training.recall.practice import Practice, Row

_OPENINGS, _OPENING_TOKENS = 24, 3
ADDED_TOKENS = _OPENINGS * _OPENING_TOKENS
PLAIN_TOKENS = 512


@dataclass
class Rows:
    """Packs tiny documents behind each row of practice.

    A model turns a text's first token into the sink on which its idle attention rests, and reads badly if that fails.
    One first token in each row would be too few to learn it from.
    """

    practice: Practice

    def __len__(self) -> int:
        return len(self.practice)

    def __getitem__(self, number: int) -> Row:
        return self._with_openings(self.practice[number])

    def of_one_length(self, count: int) -> list[Row]:
        """Rows of plain text, which can be read as one batch."""
        return [self._with_openings(row) for row in self.practice.plain_rows(count, PLAIN_TOKENS)]

    def _with_openings(self, row: Row) -> Row:
        rng, encoder = random.Random(row.seed), self.practice.encoder
        lead, ids = encoder.prompt("", chat=False), list(row.ids)
        for _ in range(_OPENINGS):
            begin = rng.randrange(len(row.ids) - _OPENING_TOKENS)
            first = rng.choice([row.ids[begin], rng.randrange(encoder.size)])
            ids += [*lead, first, *row.ids[begin + 1 : begin + _OPENING_TOKENS]][:_OPENING_TOKENS]
        positions = [*range(len(row.ids)), *list(range(_OPENING_TOKENS)) * _OPENINGS]
        return Row(ids, positions, row.held, row.answering, row.seed)


def embed(model: PreTrainedModel, rows: Sequence[Row]) -> tuple[Tensor, Context]:
    """What the backbone's `run_layers` takes, for rows of one length."""
    backbone = Decoder(model).backbone
    ids = torch.tensor([row.ids for row in rows], device=model.device)
    positions = ids.new_tensor([row.positions for row in rows])
    return backbone.embed_tokens(ids), backbone.make_context(read_layout(ids, position_ids=positions))
