"""Shares out the work of making a hybrid. All of it grows with one setting, the number of steps."""

import math
from typing import NamedTuple

from hf_longctx.models.config import BackboneConfig
from hf_longctx.training.hybrid.design import Design

_STEPS_PER_TRIAL, _FEWEST_TRIALS, _MOST_TRIALS = 64, 2, 16
_WIDTH_PER_ROW = 32  # A start needs a row for so many hidden features, which is sixteen tokens for each unknown.
_MOST_ROWS, _MOST_TEXTS = 128, 4096  # The rows of a start are read as one batch.
_EPOCHS, _RANKING_EPOCHS = 10, 5  # in which Mamba-2 goes over the rows of its start


class Start(NamedTuple):
    rows: int
    rehearsals: int


class Budget(NamedTuple):
    own_texts: int
    to_rank: Start  # of a student in every layer, which need only be good enough to compare the layers
    trials: int  # the quizzes on which the layers are compared, and as many texts
    to_keep: Start
    fitting: int  # steps in which each student learns alone
    distilling: int  # steps in which they learn together

    @classmethod
    def of(cls, decoder: BackboneConfig, design: Design, steps: int, rows_per_step: int) -> "Budget":
        least = math.ceil(decoder.hidden_size / _WIDTH_PER_ROW)
        rows = max(least, min(4 * steps // 5, _MOST_ROWS))
        texts = min(4 * steps * rows_per_step, _MOST_TEXTS)
        ranking_rows = max(least, rows // 4)
        trials = min(max(math.ceil(steps / _STEPS_PER_TRIAL), _FEWEST_TRIALS), _MOST_TRIALS)
        if design.makes_mamba(decoder):  # it learns alone in its start, where a step needs no teacher
            to_rank = Start(ranking_rows, _RANKING_EPOCHS * ranking_rows)
            return cls(texts, to_rank, trials, Start(rows, _EPOCHS * rows), 0, steps)
        return cls(texts, Start(ranking_rows, 0), trials, Start(rows, 0), steps - steps // 2, steps // 2)
