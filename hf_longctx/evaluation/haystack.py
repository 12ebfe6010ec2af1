"""Hides needles in text, and lays a puzzle out as a prompt of an exact number of tokens."""

import bisect
import itertools
import random
import re
from collections.abc import Iterator, Sequence

from hf_longctx.data.encode import Encoder
from hf_longctx.data.synthesis.planting import edge_before
from hf_longctx.evaluation.needles import Puzzle, plain_filler
from hf_longctx.messages import InputError, say_once

_BATCH = 256  # sentences tokenised at a time


def sentences_of(texts: Sequence[str]) -> list[str]:
    """Split texts into sentences, each with the white space before it."""
    found = [part for part in re.split(r"(?<=[.!?])(?=\s)|(?<=[。！？])", "\n\n".join(texts)) if part.strip()]
    if not found:
        raise InputError("There is no text to hide needles in.")
    return found


def build_prompt(
    puzzle: Puzzle,
    encoder: Encoder,
    chat: bool,
    tokens: int,
    depth: float | None,
    text: Sequence[str],
    rng: random.Random,
) -> list[int]:
    """Build a prompt of exactly `tokens`, from parts that are tokenised apart. With no `depth`, needles keep order."""
    question = f"\n\n{puzzle.question}" if chat else f"\n\nQuestion: {puzzle.question}\nAnswer: {puzzle.lead_in}"
    head, tail = encoder.frame(f"{puzzle.instruction}\n\n", question, chat)
    tail += encoder.plain(puzzle.lead_in) if chat else []
    needles = [encoder.plain(f" {needle}") for needle in puzzle.needles]
    room = tokens - len(head) - len(tail) - sum(map(len, needles))

    if puzzle.haystack or not text:
        sentences: Iterator[str] = (f" {s}" for s in (puzzle.haystack(room) if puzzle.haystack else plain_filler()))
    else:
        sentences = itertools.islice(itertools.cycle(text), rng.randrange(len(text)), None)
    hay, edges = list[int](), [0]
    while len(hay) < room and (batch := list(itertools.islice(sentences, _BATCH))):
        for ids in encoder.plain_texts(batch):
            hay += ids
            edges.append(len(hay))
    if not 0 < room <= len(hay):
        raise InputError(f"A prompt of {tokens:,} tokens is too short for this task. Choose a greater length.")
    if text and not puzzle.haystack and bisect.bisect_left(edges, room) > len(text):
        say_once("The text is shorter than some prompts, so it is repeated.")

    depths = [rng.random() for _ in needles]
    depths = sorted(depths) if depth is None else [depth, *depths[1:]]
    del hay[room:]
    places = [edge_before(edges, round(d * room), room) for d in depths]
    for at, _, needle in sorted(zip(places, depths, needles), reverse=True):
        hay[at:at] = needle
    return head + hay + tail
