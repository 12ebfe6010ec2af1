"""The user's own questions. Their texts are laid end to end, and a row is a stretch of that."""

import itertools
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field

from hf_longctx.data.encode import Encoder
from hf_longctx.data.passages import split_text
from hf_longctx.evaluation.quiz.items import Item
from hf_longctx.evaluation.quiz.question import Question, first_line
from hf_longctx.evaluation.quiz.rows import Asked, Row, Source
from hf_longctx.evaluation.quiz.scoring import contains, share_of_words
from hf_longctx.inference.queries import Query
from hf_longctx.inference.reader import Answered
from hf_longctx.messages import InputError

OWN = "own"
_MOST_QUESTIONS, _EXAMPLES = 40, 2  # of a row
_SLACK = {False: 4, True: 32}  # tokens beyond the right answer's, by whether it is a chat, which answers in sentences


@dataclass(frozen=True)
class OwnQuestion(Question):
    """Any one of its answers is right. It scores the share of that answer's words which the model writes."""

    def query(self, encoder: Encoder, chat: bool) -> Query:
        longest = max(len(encoder.plain(f" {answer}")) for answer in self.answers)
        return Query(self.prompt(encoder, chat), longest + _SLACK[chat])

    def score(self, answer: Answered) -> float:
        return max(share_of_words(first_line(answer.text), right) for right in self.answers)


@dataclass(eq=False)
class Passage:
    """A short text, or a part of a long one, with the questions that it answers."""

    text: str
    ids: list[int]
    items: list[Item] = field(default_factory=list)
    asked: int = 0  # how many of them earlier rows have taken


def own_rows(
    items: Sequence[Item],
    padding: list[int],
    lengths: Sequence[int],
    count: int,
    encoder: Encoder,
    chat: bool,
    seed: int,
) -> list[Row]:
    """Build up to `count` rows, which ask no question twice. `padding` comes first if the texts are too few."""
    passages, rng, rows = _passages(items, min(lengths) // 4, encoder), random.Random(seed), list[Row]()
    most = min(_MOST_QUESTIONS, math.ceil(len(items) / count))
    while len(rows) < count and (waiting := [p for p in passages if p.asked < len(p.items)]):
        anchor = rng.choice(waiting)
        earlier, stretch = _stretch_around(anchor, passages, max(lengths), rng)
        shown = None if chat else _for_examples(stretch, anchor)
        chosen: dict[Passage, list[Item]] = {}
        for passage in (other for other in _by_nearness(stretch, anchor) if other is not shown):
            taken = passage.items[passage.asked :][: most - sum(map(len, chosen.values()))]
            if (
                taken
                and _row(stretch, chosen | {passage: taken}, shown, [], encoder).room(min(lengths), encoder, chat) >= 0
            ):
                chosen[passage] = taken
                passage.asked += len(taken)
        if anchor not in chosen:
            where = anchor.items[anchor.asked].where
            raise InputError(f"{where}: the question and its passage do not fit in {min(lengths):,} tokens.")
        rows.append(_row(stretch, chosen, shown, padding + earlier, encoder))
    return rows


def _passages(items: Sequence[Item], size: int, encoder: Encoder) -> list[Passage]:
    """Cut the texts into passages, and give each question to the one that holds its answer and most of its words."""
    by_text: dict[str, list[Passage]] = {}
    for item in items:
        if item.context not in by_text:
            # The gap comes first, because a text that ends in white space gets tokens that are rare before a word.
            parts = [text for text, _ in split_text(encoder, f"\n\n{item.context.strip()}", size)]
            by_text[item.context] = list(map(Passage, parts, encoder.plain_texts(parts)))
        own = by_text[item.context]
        best = own[0] if len(own) == 1 else max(own, key=lambda passage: _relevance(passage, item))
        best.items.append(item)
    return list(itertools.chain(*by_text.values()))


def _relevance(passage: Passage, item: Item) -> tuple[float, float]:
    holds_answer = max(contains(passage.text, answer) for answer in item.answers)
    return holds_answer, share_of_words(passage.text, " ".join([item.question, *item.answers]))


def _stretch_around(
    anchor: Passage, passages: list[Passage], length: int, rng: random.Random
) -> tuple[list[int], list[Passage]]:
    """Neighbouring passages that nearly fill the length, with the anchor at a random depth. They wrap around.

    The tokens that come before them are returned first.
    """
    at, room = passages.index(anchor), 15 * length // 16 - len(anchor.ids)
    others = passages[at + 1 :] + passages[:at]
    after = _filling(others, round(rng.random() * room))
    backwards = others[len(after) :][::-1]
    before = _filling(backwards, room - sum(len(passage.ids) for passage in after))
    earlier = _filling(backwards[len(before) :], length)
    return [token for passage in earlier[::-1] for token in passage.ids], [*before[::-1], anchor, *after]


def _filling(passages: list[Passage], room: int) -> list[Passage]:
    totals = itertools.accumulate(len(passage.ids) for passage in passages)
    return passages[: sum(total <= room for total in totals)]


def _by_nearness(stretch: list[Passage], anchor: Passage) -> list[Passage]:
    """Order the passages by their distance from the anchor, or from the place half a row away.

    A row thus asks about two depths, and when it is cut short it still has two whole runs of text.
    """
    first = stretch.index(anchor)
    second = (first + len(stretch) // 2) % len(stretch)
    places = sorted(range(len(stretch)), key=lambda at: (min(abs(at - first), abs(at - second)), at != first))
    return [stretch[at] for at in places]


def _for_examples(stretch: list[Passage], anchor: Passage) -> Passage | None:
    """The last passage with questions. A base model is shown some with their answers, and then knows what is wanted."""
    return next((passage for passage in reversed(stretch) if passage.items and passage is not anchor), None)


def _row(
    stretch: list[Passage],
    chosen: dict[Passage, list[Item]],
    shown: Passage | None,
    padding: list[int],
    encoder: Encoder,
) -> Row:
    """The chosen passages are the sources, and the others the text. At its full length the row has them in order."""
    text, breaks, places = list[int](), [0], {}
    for passage in stretch:
        if passage in chosen or passage is shown:
            places[passage] = len(text)
        else:
            text += passage.ids
            breaks.append(len(text))
    row = Row(padding + text, breaks=[len(text) - place for place in breaks], spread=len(text))
    row.sources = [Source(passage.ids, place / max(len(text), 1)) for passage, place in places.items()]
    begins = [0, *itertools.accumulate(len(passage.ids) for passage in stretch)]
    for passage, begin in zip(stretch, begins):
        questions = [OwnQuestion(item.question, "", item.answers, []) for item in chosen.get(passage, [])]
        row.asked += [Asked(OWN, begin / begins[-1], question) for question in questions]
    examples = shown.items[:_EXAMPLES] if shown else []
    row.examples = "".join(f"\n\nQuestion: {item.question}\nAnswer: {item.answers[0]}" for item in examples)
    return row
