"""Recall, reading time and cache size of a model before and after `hf-longctx window`, on the same rows.

python -m benchmarks.windows BOOK.txt MODEL WINDOWED_MODEL
"""

import argparse
import math
import random
import time
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from transformers import AutoTokenizer, DynamicCache, PreTrainedModel

import hf_longctx as lc
from hf_longctx.data.encode import Encoder
from hf_longctx.data.reading.read import read_text
from hf_longctx.data.synthesis.planting import plant

# A pass over a long row is dear, so a row holds many facts: one for each name.
_NAMES = (
    "Abigail Bernard Cecilia Dominic Eleanor Ferdinand Gertrude Horace Isabel Jasper Leonard Matilda "
    "Nicholas Olivia Percy Rosalind Sebastian Theresa Ursula Vincent Winifred Xavier Yvonne Zachary "
    "Albert Beatrice Calvin Dorothy Edmund Florence Gilbert Harriet Irene Julian Kenneth Lydia Martin Nora Oscar Ivan "
    "Pauline Quentin Rupert Sylvia Tobias Victor Walter Agnes Bruno Clara Daniel Edith Felix Gordon Helen Judith"
)
NAMES, VALUES = _NAMES.split(), range(10_000, 100_000)
WORDINGS = (
    "The locker of {} opens with",
    "The parcel for {} bears the stamp",
    "The raffle ticket held by {} reads",
    "The bicycle that {} rides is engraved with",
)
CHUNK, LAST = 2048, 512


class Row(NamedTuple):
    ids: list[int]
    answers: list[range]
    last: range  # the text's last tokens


class Fact(NamedTuple):
    ids: list[int]
    answer: range  # the tokens of its value


def write_fact(cue: str, value: str, encoder: Encoder) -> Fact:
    """The sentence is tokenised whole, as a model would meet it. A space that is a token of its own is no answer."""
    sentence = f" {cue} {value}."
    ends = [*encoder.begins(sentence)[1:], len(sentence)]
    first = sum(end <= sentence.rindex(value) for end in ends)
    return Fact(encoder.plain(sentence), range(first, 1 + sum(end < len(sentence) - 1 for end in ends)))


def write_row(text: list[int], length: int, encoder: Encoder, rng: random.Random) -> Row:
    pairs = zip(rng.sample(NAMES, len(NAMES)), rng.sample(VALUES, len(NAMES)))
    cues = [(WORDINGS[i % len(WORDINGS)].format(name), value) for i, (name, value) in enumerate(pairs)]
    facts = [write_fact(cue, str(value), encoder) for cue, value in cues]
    lead, gap = encoder.prompt("", chat=False), encoder.plain("\n\n")
    room = length - len(lead + gap) - 2 * sum(len(fact.ids) for fact in facts)
    depths = [(i + rng.random()) / len(facts) for i in range(len(facts))]
    ids = lead + plant(text[: room - LAST], [fact.ids for fact in facts], depths, encoder)[0] + text[room - LAST : room]
    last, answers = range(len(ids) - LAST, len(ids)), []
    ids += gap
    for fact in rng.sample(facts, len(facts)):
        answers.append(range(len(ids) + fact.answer.start, len(ids) + fact.answer.stop))
        ids += fact.ids
    return Row(ids, answers, last)


@torch.no_grad()
def measure(model: PreTrainedModel, row: Row) -> str:
    """Read the row in chunks, as `generate` would. A fact counts if each token of its value is the first choice."""
    ids, cache, began = torch.tensor([row.ids]), DynamicCache(), (time.perf_counter(), time.process_time())
    hidden = torch.cat([model.model(chunk, cache=cache).last_hidden_state[0] for chunk in ids.split(CHUNK, 1)])
    seconds = f"{time.perf_counter() - began[0]:.1f} | {time.process_time() - began[1]:.1f}"
    size = sum(t.untyped_storage().nbytes() for layer in cache.layers for t in layer.state.values())

    def predicted(span: range) -> tuple[torch.Tensor, torch.Tensor]:
        return model.lm_head(hidden[span.start - 1 : span.stop - 1]), ids[0, span.start : span.stop]

    recalled = sum(torch.equal(logits.argmax(1), wanted) for logits, wanted in map(predicted, row.answers))
    perplexity = math.exp(F.cross_entropy(*predicted(row.last)))
    return f"{recalled} of {len(row.answers)} | {perplexity:.2f} | {seconds} | {size / 2**20:,.0f}"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.windows", description=__doc__)
    parser.add_argument("book", type=Path)
    parser.add_argument("models", nargs="+", help="Hub ids or folders, which share a tokenizer")
    parser.add_argument("--length", type=int, default=16_384)
    parser.add_argument("--rows", type=int, nargs="+", default=[0, 1], help="which stretches of the book to read")
    parser.add_argument("--skip", type=int, default=8000, help="characters of front matter")
    args = parser.parse_args()
    encoder = Encoder(AutoTokenizer.from_pretrained(args.models[0]))
    book = encoder.plain(read_text(args.book)[args.skip :])
    if len(book) < (max(args.rows) + 1) * args.length:
        parser.error(f"The book has only {len(book):,} tokens.")
    rows = {n: write_row(book[n * args.length :], args.length, encoder, random.Random(n)) for n in args.rows}

    print(f"float32, {torch.get_num_threads()} threads.\n")
    print(f"| model | row | facts | perplexity of the last {LAST} | seconds | of CPU | cache MiB |")
    print("|---|" + "---:|" * 6)
    for name in args.models:
        model = lc.from_checkpoint(name, dtype="float32").eval()
        with torch.no_grad():
            model(torch.tensor([book[:64]]))  # compiles the kernels
        for number, row in rows.items():
            print(f"| {name} | {number} | {measure(model, row)} |", flush=True)


if __name__ == "__main__":
    main()
