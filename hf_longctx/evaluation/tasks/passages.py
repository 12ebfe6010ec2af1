"""How much a passage far back helps with its own continuation, once its first words come again."""

import statistics
from dataclasses import dataclass

from hf_longctx.data.encode import Encoder
from hf_longctx.evaluation.quiz.question import Material, Problem, Question
from hf_longctx.inference.queries import Query
from hf_longctx.inference.reader import Answered

_CUE, _REST = 8, 32  # tokens


@dataclass(frozen=True)
class Continuation(Question):
    """Its one answer is the rest of the passage. It scores the share of those tokens that are the first choice."""

    def query(self, encoder: Encoder, chat: bool) -> Query:
        rest = encoder.plain(self.answers[0])
        return Query(self.prompt(encoder, chat) + rest, scored=len(rest))

    def score(self, answer: Answered) -> float:
        return statistics.fmean(answer.guessed)


def make(material: Material) -> Problem:
    """The passages are the text's first tokens. The row keeps the text's end, so each lies there only where planted."""
    decode, size = material.encoder.tokenizer.decode, _CUE + _REST
    sources, questions = list[str](), list[Question]()
    for begin in range(0, max(material.count // 2, 1) * size, size):
        ids = material.text[begin : begin + size]
        passage, cue = (
            decode(ids).strip(),
            decode(ids[:_CUE]).strip().rstrip("\ufffd"),
        )  # a token may end inside a letter
        if cue and passage.startswith(cue) and (rest := passage.removeprefix(cue)):
            asked = f'Quote the passage that begins with "{cue}".'
            questions.append(Continuation(asked, cue, [rest], [len(sources)], bare=True))
            sources.append(f"\n\n{passage}\n")
    return Problem(sources, questions)
