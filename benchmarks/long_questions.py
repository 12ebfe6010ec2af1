"""Joins the short texts of a question set, such as XQuAD, into long documents for `hf-longctx eval qa`.

The documents begin at evenly spaced texts, and overlap if the set is small. No question is asked twice.
"""

import argparse
import itertools
import json
import random
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from transformers import AutoTokenizer

from hf_longctx.evaluation.quiz.items import Item, load_questions

_FOR_THE_QUESTION = 192  # tokens of the length, for the chat template, the question and its answer


def long_records(
    items: Sequence[Item], sizes: Mapping[str, int], room: int, documents: int, questions: int
) -> Iterator[dict[str, object]]:
    """Yield up to that many questions about each document. `sizes` has each text's tokens, in the texts' order."""
    texts, waiting, rng = list(sizes), list(items), random.Random(0)
    for number in range(documents):
        first = number * len(texts) // documents
        following = texts[first:] + texts[:first]
        totals = itertools.accumulate(sizes[text] for text in following)
        joined = following[: sum(total <= room for total in totals)]
        answerable = [item for item in waiting if item.context in joined]
        for item in rng.sample(answerable, min(questions, len(answerable))):
            waiting.remove(item)
            yield {"context": "\n\n".join(joined), "question": item.question, "answer": item.answers}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM-135M-Instruct")
    parser.add_argument("--length", type=int, default=8192)
    parser.add_argument("--documents", type=int, default=8)
    parser.add_argument("--questions", type=int, default=20, help="about each document")
    args = parser.parse_args()

    items, tokenizer = load_questions(args.source), AutoTokenizer.from_pretrained(args.tokenizer)
    sizes = {item.context: len(tokenizer.tokenize(f"{item.context}\n\n")) for item in items}
    records = long_records(items, sizes, args.length - _FOR_THE_QUESTION, args.documents, args.questions)
    args.output.write_text("".join(f"{json.dumps(record)}\n" for record in records), "utf-8")


if __name__ == "__main__":
    main()
