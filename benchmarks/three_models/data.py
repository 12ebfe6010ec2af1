"""Writes the tokenizer and the rows that the three models train on.

In half an hour, a model of this size does not learn to copy from long rows, even if they repeat passages. The first
rows are therefore a drill that begins with short documents of few different tokens. The rest are text, some of it with
repeats or facts. The rows must be read in this order.
"""

import json
import random
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from hf_longctx.data.encode import Encoder
from hf_longctx.data.synthesis.planting import plant
from hf_longctx.training.recall.facts import FactMaker

VOCABULARY = 2048
DRILL_SHARE = 0.3
SHARES = {"text": 5, "repeated text": 1, "repeated noise": 1, "facts": 2}  # of the other rows
PASSAGE_TOKENS = (12, 48)
FACTS = 8


def read_book(path: Path) -> str:
    """A book's text, without its line breaks and Project Gutenberg's header and licence."""
    text = path.read_text(encoding="utf-8", errors="replace")
    return " ".join(text.split("*** START OF", 1)[-1].split("*** END OF", 1)[0].split())


def train_tokenizer(books: list[str]) -> PreTrainedTokenizerFast:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    options = {"special_tokens": ["<end>"], "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    tokenizer.train_from_iterator(books, trainers.BpeTrainer(vocab_size=VOCABULARY, show_progress=False, **options))
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>")


def with_repeats(tokens: list[int], rng: random.Random) -> list[int]:
    """As many tokens, of which about half are passages that came before."""
    row: list[int] = []
    while len(row) < len(tokens):
        size = rng.randint(*PASSAGE_TOKENS)
        if len(row) >= size and rng.random() < 0.5:
            begin = rng.randint(0, len(row) - size)
            row += row[begin : begin + size]
        else:
            row += tokens[len(row) : len(row) + size]
    return row[: len(tokens)]


def with_facts(tokens: list[int], maker: FactMaker, rng: random.Random) -> list[int]:
    """As many tokens, with facts that are stated in the first half and asked for in the second."""
    facts = maker.group(FACTS, most_tokens=len(tokens) * 3 // 4)
    needles = [fact.statement.ids for fact in facts] + [fact.question.ids for fact in facts]
    depths = [rng.uniform(0, 0.5) for _ in facts] + [rng.uniform(0.6, 1) for _ in facts]
    row, _ = plant(tokens[sum(map(len, needles)) :], needles, depths, maker.encoder)
    return row


def drill(rows: int, length: int, vocabulary: int, rng: random.Random) -> Iterator[list[int]]:
    """Documents that repeat a phrase of random tokens. The choice of tokens grows first, and then the length."""
    for progress in np.linspace(0, 1, rows):
        choice = int(2 ** np.interp(progress, [0.4, 0.75], np.log2([64, vocabulary - 1])))
        size = 2 ** round(np.interp(progress, [0.75, 1], np.log2([32, length])))
        for _ in range(length // size):
            phrase = rng.sample(range(1, choice + 1), rng.randint(size // 8, size // 2))
            yield (phrase * 8)[:size]


def prose(books: list[str], rows: int, length: int, encoder: Encoder, rng: random.Random) -> Iterator[list[int]]:
    """Rows from anywhere in the books. Each is drawn anew, so what it repeats cannot be learnt by heart."""
    maker, tokens = FactMaker(encoder, rng), encoder.plain(" ".join(books))
    for kind in rng.choices(list(SHARES), list(SHARES.values()), k=rows):
        begin = rng.randint(0, len(tokens) - length)
        row = tokens[begin : begin + length]
        if kind == "repeated text":
            row = with_repeats(row, rng)
        elif kind == "repeated noise":  # which no knowledge of the language helps to guess
            row = with_repeats(rng.choices(range(1, encoder.size), k=length), rng)
        elif kind == "facts":
            row = with_facts(row, maker, rng)
        yield row


def write_rows(books: list[str], tokenizer: PreTrainedTokenizerFast, rows: int, length: int, path: Path) -> None:
    rng, encoder, drilled = random.Random(0), Encoder(tokenizer), round(rows * DRILL_SHARE)
    documents = chain(drill(drilled, length, encoder.size, rng), prose(books, rows - drilled, length, encoder, rng))
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps({"input_ids": document}) + "\n" for document in documents)
