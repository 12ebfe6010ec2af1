"""The rows that a hybrid learns on: recall's practice without gaps, and many beginnings of texts."""

import random
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_longctx.layers.contract import Context
from hf_longctx.models.decoder import Decoder
from hf_longctx.segments import read_layout
from hf_longctx.training.recall.practice import ROW_KINDS, Practice, Row

_OPENINGS, _OPENING_TOKENS = 24, 3
ADDED_TOKENS = _OPENINGS * _OPENING_TOKENS
PLAIN_TOKENS = 512
_LINE_WIDTHS = 60, 100  # characters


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
        row = self.practice[number]
        is_wrapped = not row.answering and number // len(ROW_KINDS) % 2 == 0  # a quiz needs its tokens in their places
        return self._with_openings(self._wrapped(row) if is_wrapped else row)

    def of_one_length(self, count: int) -> list[Row]:
        """Rows of plain text, which can be read as one batch. Every other one is wrapped."""
        rows = self.practice.plain_rows(count, PLAIN_TOKENS)
        return [self._with_openings(row if number % 2 else self._wrapped(row)) for number, row in enumerate(rows)]

    def _wrapped(self, row: Row) -> Row:
        """The row's text in lines of one width, as in a PDF or a mail, and in as many tokens.

        Some heads measure the line to foretell its end. They are idle in the model's own text, which is never wrapped.
        """
        encoder, width = self.practice.encoder, random.Random(row.seed).randint(*_LINE_WIDTHS)
        lines = encoder.tokenizer.decode(row.ids, skip_special_tokens=True).split("\n")
        ids = encoder.prompt("\n".join(textwrap.fill(line, width) for line in lines), chat=False)
        return replace(row, ids=ids[: len(row.ids)] + row.ids[len(ids) :])

    def _with_openings(self, row: Row) -> Row:
        rng, encoder = random.Random(row.seed), self.practice.encoder
        lead, ids = encoder.prompt("", chat=False), list(row.ids)
        for _ in range(_OPENINGS):
            begin = rng.randrange(len(row.ids) - _OPENING_TOKENS)
            first = rng.choice([row.ids[begin], rng.randrange(encoder.size)])
            ids += [*lead, first, *row.ids[begin + 1 : begin + _OPENING_TOKENS]][:_OPENING_TOKENS]
        positions = [*range(len(row.ids)), *list(range(_OPENING_TOKENS)) * _OPENINGS]
        return replace(row, ids=ids, positions=positions)


def embed(model: PreTrainedModel, rows: Sequence[Row]) -> tuple[Tensor, Context]:
    """What the backbone's `run_layers` takes, for rows of one length."""
    backbone = Decoder(model).backbone
    ids = torch.tensor([row.ids for row in rows], device=model.device)
    positions = ids.new_tensor([row.positions for row in rows])
    return backbone.embed_tokens(ids), backbone.make_context(read_layout(ids, position_ids=positions))
