"""How the verdict decides."""

import random
import re
from collections import Counter

import pytest

from hf_longctx.evaluation import measure_verdict
from hf_longctx.evaluation.intervals import ratio
from hf_longctx.evaluation.judging import Losses, Paired, judge, looks
from hf_longctx.evaluation.reach import find_reach
from hf_longctx.evaluation.reports.tables import verdict_table
from hf_longctx.evaluation.verdict import MOST_ROWS
from tests.evaluation.solver import Solver
from tests.evaluation.test_recall import DOCUMENTS, ITEMS


def verdict(original, final, lengths=(5000, 9000), **options):
    return measure_verdict(lambda: original, lambda: final, DOCUMENTS, lengths, **options)


@pytest.mark.parametrize(
    ("final", "outcome", "words"),
    [
        ({}, "worked", "at 9,000 tokens the model keeps 100% (100% to 100%) of the original's recall"),
        ({"reach": 5000}, "failed", "try recall training"),
        ({"reach": 1}, "failed", "and at 5,000 tokens it keeps 0%"),
        ({"loss": 1.1}, "failed", "perplexity on short text changes by +10.5%"),
    ],
)
def test_the_outcome_follows_recall_and_perplexity(final, outcome, words):
    report = verdict(Solver(5000), Solver(**final))
    assert (report["outcome"], report["worked"]) == (outcome, outcome == "worked") and words in report["sentence"]
    assert report["samples"] == 4  # it was clear at the first look


@pytest.mark.parametrize(("sees", "reach"), [(2100, 2100), (4200, 4200), (8400, 8400), (1, 8400)])
def test_a_model_reads_as_far_as_it_keeps_its_recall(sees, reach):
    """One that can do no task has nothing to lose at any length."""
    assert find_reach(Solver(sees), DOCUMENTS, 8400, samples=4) == reach


def test_one_length_is_named_once():
    assert verdict(Solver(), Solver(1), lengths=(5000, 5000))["sentence"].count("at 5,000 tokens") == 1


def test_guessing_the_next_word_is_no_recall():
    report = verdict(Solver(1), Solver(1))
    assert report["original"]["kinds"]["passages"]["score"] > 10
    assert (report["outcome"], report["worked"], report["counted"]) == ("unclear", None, [])
    assert "can do none of the tasks" in report["sentence"]


def test_it_reads_more_rows_while_the_outcome_is_open():
    class Uneven(Solver):
        def ask(self, text, queries):
            self.reach = 5500 if sum(text) % 2 else 9000
            return super().ask(text, queries)

    report = verdict(Solver(), Uneven(), samples=7)
    assert (report["outcome"], report["samples"]) == ("unclear", 7) and "more than 7 rows" in report["sentence"]
    assert report["final"]["results"] == verdict(Solver(), Uneven(), samples=7, read_all=True)["final"]["results"]


def test_the_generated_kinds_do_not_make_up_for_the_user_s_questions():
    class Drilled(Solver):
        def ask(self, text, queries):
            return [a._replace(text="") if re.fullmatch(r"7\d{3}", a.text) else a for a in super().ask(text, queries)]

    report = verdict(Solver(), Drilled(), questions=ITEMS)
    assert report["checks"]["long"]["outcome"] == "worked" and report["outcome"] == "failed"
    assert "on your questions at 9,000 tokens it keeps 0%" in report["sentence"]


def test_shares_count_from_the_floor_and_only_for_kinds_that_the_original_can_do():
    kinds = {"passages": (0, 40, 80, 80, 60), "chain": (33, 0, 35, 35, 35), "values": (0, 0, 5, 5, 100)}
    same = [Losses(row, 1, 1) for row in range(4)]
    found = judge([Paired(row, kind, *scores) for row in range(4) for kind, scores in kinds.items()], same, same)
    assert (found.outcome, found.counted, found.checks["long"]["value"]) == ("failed", ["passages"], 0.5)


def test_the_interval_of_a_mean_is_students():
    """Cushny and Peebles' gains in sleep, as Student (1908) paired them: 1.58 hours, from 0.700 to 2.460."""
    gains = [1.2, 2.4, 1.3, 1.3, 0.0, 1.0, 1.8, 0.8, 4.6, 1.4]
    found = ratio((patient, gain, 1) for patient, gain in enumerate(gains))
    assert [found["value"], *found["interval"]] == pytest.approx([1.58, 0.700, 2.460], abs=5e-4)


def simulated(kept, rng):
    """One verdict. Rows differ in difficulty, and each model answers each question independently of the other."""
    scores, losses = [], []
    for count in looks(MOST_ROWS):
        for row in range(len(losses), count):
            ease, luck = rng.uniform(0.3, 0.7), rng.uniform(0.85, 1.15)
            for kind in "abcde" * 6:
                right = [100 * (rng.random() < chance) for chance in (ease, ease, kept * luck * ease)]
                scores.append(Paired(row, kind, 100 / 6, 0, *right))
            losses.append(Losses(row, 3, 3 + rng.gauss(0, 0.01)))
        if (outcome := judge(scores, losses, losses).outcome) != "unclear":
            break
    return outcome


def test_in_simulation_half_is_seldom_called_worked_and_equal_seldom_failed():
    rng = random.Random(0)
    half, equal = (Counter(simulated(kept, rng) for _ in range(200)) for kept in (0.5, 1))
    assert half["worked"] <= 10 and equal["failed"] <= 10
    assert half["failed"] >= 150  # and it is not always unclear


@pytest.mark.parametrize(("loss", "outcome"), [(1.1, "worked"), (1.2, "failed")])
def test_a_conversion_has_its_own_limits_and_tells_the_cache(loss, outcome):
    original, final = Solver(), Solver(loss=loss)
    final.model.config.update({"sliding_window": 101, "window_layers": [0]})
    final.model.config.history = {"runs": [{"settings": {"objective": "hybrid"}}]}
    report = verdict(original, final, lengths=(5000, 5000))
    assert report["outcome"] == outcome and f"The conversion {outcome}" in report["sentence"]
    before, after = report["running"]["original"], report["running"]["final"]
    assert after["cache_bytes"] / before["cache_bytes"] == pytest.approx((5000 + 100) / (2 * 5000))
    assert verdict_table([report]).rows[-2][0] == "reading, tokens a second" and after["answering"] > 0
