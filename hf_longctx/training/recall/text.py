"""Draws stretches of the user's text for the teacher's pages."""

import random
from collections.abc import Sequence
from typing import Any

from hf_longctx.data.pack import document_lengths
from hf_longctx.messages import InputError


class Texts:
    """Several sets of documents, each with its share of the pages. Within a set, every token is as likely."""

    def __init__(self, parts: Sequence[Any], shares: Sequence[float] | None = None) -> None:
        self.parts, self.shares = parts, shares
        self.lengths = [_lengths(part) for part in parts]
        if not all(sum(lengths) for lengths in self.lengths):
            raise InputError("There is no text to train on.")

    def __len__(self) -> int:
        return sum(map(sum, self.lengths))

    def draw(self, count: int, rng: random.Random) -> list[int]:
        """`count` tokens: a stretch of one document, or several whole ones if they are short."""
        (part,) = rng.choices(range(len(self.parts)), self.shares)
        lengths, tokens = self.lengths[part], list[int]()
        for index in rng.choices(range(len(lengths)), lengths, k=count):
            begin = 0 if tokens else rng.randint(0, max(lengths[index] - count, 0))
            tokens += map(int, self.parts[part][index]["input_ids"][begin : begin + count - len(tokens)])
            if len(tokens) == count:
                break
        return tokens


def _lengths(documents: Any) -> list[int]:
    if not hasattr(documents, "__len__"):
        raise InputError("Recall training draws from anywhere in its text, so it cannot read a stream.")
    if hasattr(documents, "with_format"):
        return document_lengths(documents).tolist()
    return [len(document["input_ids"]) for document in documents]
