"""Writes the rows of practice. Each is short enough for the original model, and most stand for a long one."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field

from hf_longctx.data.encode import Encoder
from hf_longctx.training.recall.facts import Fact, FactMaker, Pair
from hf_longctx.training.recall.questions import FRAMES, gap_questions, gaps_in, mined_wording
from hf_longctx.training.recall.text import Texts

QUIZ_TOKENS, TEXT_TOKENS = 704, 1024  # the most in a row
STORED_TOKENS, _STORED_PIECES = 512, 8  # of a row whose keys are stored
_PASSAGES, _QUESTIONS, _FACTS = 3, 4, 6  # in a quiz. The questions are those about each passage.
_DRAWS = 3  # of text, for each passage
_OPENING = 8  # A text's first tokens draw attention from everywhere, so they stay in their place.
_SETTLING = 24  # A piece's first tokens depend on what precedes it, which differs between teacher and student.
MOST_HELD = 320  # tokens of a row that are held to the teacher. Each costs a pass through the head.
_CHAT_REQUEST = "\n\nQuiz yourself on all of the above."
# Whether a row is a quiz, and whether it is spread over the new length. The rows take these in turn.
ROW_KINDS = ((True, True), (False, False), (True, True), (True, False), (True, True), (False, True))


@dataclass
class Row:
    """Pieces of text. The teacher reads them side by side, and the student at their `positions`."""

    ids: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    held: list[int] = field(default_factory=list)  # the places whose prediction is to be the teacher's
    answering: list[int] = field(default_factory=list)  # the places that predict a token of a true answer
    seed: int = 0  # chooses the stored keys that fill the gaps

    @property
    def has_gaps(self) -> bool:
        return self.positions[-1] >= len(self.ids)

    @property
    def answers(self) -> list[int]:
        """The tokens that the `answering` places are to predict."""
        return [self.ids[place + 1] for place in self.answering]


@dataclass
class Piece:
    """Tokens that stay side by side."""

    ids: list[int]
    held: list[int] = field(default_factory=list)  # as in a `Row`, but counted from the piece's beginning
    answering: list[int] = field(default_factory=list)

    @classmethod
    def of_text(cls, ids: list[int]) -> "Piece":
        return cls(ids, held=list(range(min(_SETTLING, len(ids) // 2), len(ids))))

    def ask(self, question: Fact) -> None:
        begin = len(self.ids)
        self.ids += question.ids
        self.held += range(begin + question.answer.start // 2, len(self.ids))
        self.answering += [begin + place - 1 for place in question.answer]


class Practice:
    """A data set of `count` rows. A row depends on the seed and on its number alone."""

    def __init__(
        self,
        texts: Texts,
        own_texts: Sequence[list[int]],
        encoder: Encoder,
        lengths: tuple[int, int],  # the teacher's and the student's
        count: int,
        seed: int,
        own_turns: int = 1,  # how often the model's text is drawn, for each time that the user's is
    ) -> None:
        self.texts = texts
        self.own_turns = own_turns
        self.own_texts = Texts([[{"input_ids": ids} for ids in own_texts]])
        self.encoder = encoder
        self.teacher_length, self.length = lengths
        self.count = count
        self.seed = seed
        self.rng = random.Random()
        self.facts = FactMaker(encoder, self.rng, number_share=0.4, digits=(2, 3, 4, 6))

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, number: int) -> Row:
        self.rng.seed(f"{self.seed} {number}")
        is_quiz, is_long = ROW_KINDS[number % len(ROW_KINDS)]
        is_chat = bool(self.encoder.tokenizer.chat_template) and is_quiz and self.rng.random() < 0.5
        head, tail = self.encoder.frame("", _CHAT_REQUEST if is_chat else "", is_chat, lead_in="")
        if is_quiz:
            pieces = [Piece(head + self._text(_OPENING)), *self._quiz(tail)]
        else:
            size = min(self.teacher_length, QUIZ_TOKENS if is_long else TEXT_TOKENS)
            text = self._text(size - len(head))
            pieces = [Piece(head + text[:_OPENING]), Piece.of_text(text[_OPENING:])]
        return self._laid_out(pieces, is_long)

    def rows_to_store(self, count: int) -> list[Row]:
        """Rows whose keys are to fill the others' gaps. Their pieces take turns, and so cover the length evenly."""
        self.rng.seed(self.seed)
        lead, rows = self.encoder.prompt("", chat=False), []
        size = min(STORED_TOKENS, self.teacher_length, self.length)
        held = list(range(min(_OPENING, size // 2), size))
        for number in range(count):
            positions = list(range(size))
            for place in held:
                turn = (place * _STORED_PIECES // size) * count + number
                positions[place] += (self.length - size) * turn // (_STORED_PIECES * count - 1)
            rows.append(Row(lead + self._text(size - len(lead)), positions, held))
        return rows

    def plain_rows(self, count: int, size: int) -> list[Row]:
        """Rows of nothing but text, all of one size."""
        self.rng.seed(f"{self.seed} plain")
        lead, size = self.encoder.prompt("", chat=False), min(size, self.teacher_length)
        places, rows = list(range(size)), []
        for _ in range(count):
            rows.append(Row(lead + self._text(size - len(lead)), places, places, seed=self.rng.getrandbits(62)))
        return rows

    def _text(self, count: int) -> list[int]:
        """Some of the text is the model's own, which holds it on other subjects than the user's."""
        texts = self.rng.choice([self.texts, *[self.own_texts] * self.own_turns])
        return self.encoder.run_on(texts.draw(count, self.rng))

    def _passage(self, count: int) -> list[int]:
        """Of a few texts, the one that has most to ask about."""

        def worth(ids: list[int]) -> int:
            return len({gap.sentence for gap in gaps_in(self.encoder.tokenizer.decode(ids)) if gap.worth > 1})

        return max((self._text(count) for _ in range(_DRAWS)), key=worth)

    def _quiz(self, tail: list[int]) -> list[Piece]:
        """Passages and facts in any order, and then one piece that asks about them."""
        rng, decode = self.rng, self.encoder.tokenizer.decode
        size = min(self.teacher_length, QUIZ_TOKENS)
        passages = [self._passage(size // (2 * _PASSAGES)) for _ in range(_PASSAGES)]
        facts = self._facts(decode(self._text(size // 16)), most_tokens=size // 5)
        gap = self.encoder.plain("\n\n")
        sources = [Piece.of_text(gap + ids) for ids in passages] + [Piece(fact.statement.ids) for fact in facts]

        before, after = rng.choice(FRAMES)
        found = [pair for ids in passages for pair in gap_questions(gaps_in(decode(ids)), _QUESTIONS, rng)]
        about_passages = [
            Fact.of(f"{before} {question}{after}", f" {answer}", self.encoder, end="") for question, answer in found
        ]
        asking = Piece(list(tail), held=list(range(len(tail))))
        for group in rng.sample([about_passages, [fact.question for fact in facts]], 2):
            for question in rng.sample(group, len(group)):
                asking.ask(question)
        return [*rng.sample(sources, len(sources)), asking]

    def _facts(self, text: str, most_tokens: int) -> list[Pair]:
        mined = mined_wording(text, self.rng)
        return self.facts.group(_FACTS, most_tokens, wording=self.rng.choice([(mined, mined), None]))

    def _laid_out(self, pieces: list[Piece], is_long: bool) -> Row:
        """Join the pieces. In a long row the first and the last lie at its ends, and the others at random depths."""
        rng, row = self.rng, Row(seed=self.rng.getrandbits(62))
        spare = max(self.length - sum(len(piece.ids) for piece in pieces), 0) if is_long else 0
        skipped = round(spare * (1 - rng.random() ** 2))  # the full length is the hardest, and comes most often
        shifts = [0, *sorted(rng.randint(0, skipped) for _ in pieces[2:]), skipped]
        for piece, shift in zip(pieces, shifts):
            begin = len(row.ids)
            row.ids += piece.ids
            row.positions += range(begin + shift, len(row.ids) + shift)
            row.held += [begin + place for place in piece.held]
            row.answering += [begin + place for place in piece.answering]

        end = self.teacher_length  # only a very short one cuts a row
        held = [place for place in row.held if place < end]
        answering = [place for place in row.answering if place + 1 < end]
        held = sorted(rng.sample(held, min(len(held), MOST_HELD)))
        return Row(row.ids[:end], row.positions[:end], held, answering, row.seed)
