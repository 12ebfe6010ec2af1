"""Builds rows whose answers lie further back than a window reaches."""

import random
from typing import NamedTuple

from hf_longctx.data.encode import Encoder
from hf_longctx.data.synthesis.planting import plant
from hf_longctx.messages import InputError
from hf_longctx.ops.logprobs import IGNORE
from hf_longctx.training.recall.facts import FactMaker
from hf_longctx.training.recall.text import Texts

_GROUPS, _FACTS = 2, 8  # each group of facts has one wording
_PASSAGES, _PASSAGE_TOKENS = 2, 32  # the first quarter of a passage is its cue


class Row(NamedTuple):
    text: list[int]
    questions: list[int]  # with their answers
    labels: list[int]  # for each token of the questions: itself in an answer, and else IGNORE


def write_row(texts: Texts, encoder: Encoder, length: int, window: int, rng: random.Random) -> Row:
    """A row of `length` tokens. It asks for facts and passages, none of which lies in the text's last `window`."""
    maker, lead, gap = FactMaker(encoder, rng), encoder.prompt("", chat=False), encoder.plain("\n\n")
    spare = length - window
    facts = [pair for _ in range(_GROUPS) for pair in maker.group(_FACTS, most_tokens=spare // (2 * _GROUPS))]
    size = min(_PASSAGE_TOKENS, max(spare // 32, 2))
    used = sum(len(fact.ids) for pair in facts for fact in pair) + _PASSAGES * (len(gap) + size) + len(lead + gap)
    if (room := spare - used) < size:
        raise InputError(f"A row of {length:,} tokens has no room for facts beyond a window of {window:,}.")

    tokens = encoder.run_on(texts.draw(room + window, rng))
    far, _ = plant(tokens[:room], [pair.statement.ids for pair in facts], [rng.random() for _ in facts], encoder)
    asked = [(pair.question.ids, pair.question.answer) for pair in rng.sample(facts, len(facts))]
    for begin in (rng.randint(0, len(far) - size) for _ in range(_PASSAGES)):
        asked.append((gap + far[begin : begin + size], range(len(gap) + max(size // 4, 1), len(gap) + size)))
    questions = [token for ids, _ in asked for token in ids]
    labels = [token if place in answer else IGNORE for ids, answer in asked for place, token in enumerate(ids)]
    return Row(lead + far + tokens[room:] + gap, questions, labels)
