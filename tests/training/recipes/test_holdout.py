"""Held-out text is told from training text by its tokens."""

import pytest

from hf_longctx.data.holdout import hold_out, mask_seen, unseen_tokens, without_copies
from tests.helpers import tokens

datasets = pytest.importorskip("datasets")
BOOK, OTHER = tokens(500, seed=1).tolist(), tokens(400, seed=2).tolist()


def documents(*texts):
    return datasets.Dataset.from_list([{"input_ids": ids, "labels": ids, "is_chat": False} for ids in texts])


def test_a_copy_loses_the_ending_that_is_held_out():
    rest, held = hold_out(documents([1, 2, *BOOK], OTHER, BOOK), count=1, length=64)
    assert held == [{"input_ids": BOOK[-64:], "labels": BOOK[-64:]}]
    assert sorted(rest["input_ids"]) == sorted([[1, 2, *BOOK[:-64]], BOOK[:-64], OTHER])


def test_what_stands_inside_another_document_is_not_measured():
    rest, (held,) = hold_out(documents(BOOK, [*OTHER, *BOOK[-40:], 1]), count=1, length=100)
    assert held["labels"] == BOOK[-100:-40] + [-100] * 40 and sum(map(len, rest["input_ids"])) == 841


def test_data_that_is_all_copies_is_trained_on_and_not_measured():
    rest, held = hold_out(documents(*[BOOK[:40]] * 10), count=2, length=64)
    assert len(rest) == 10 and not held


def test_stretches_are_found_wherever_they_lie():
    trained, held = [documents([*OTHER, *BOOK[100:200], 1])], list(documents(BOOK, BOOK[120:180], [1, 2]))
    assert [row["input_ids"] for row in unseen_tokens(held, trained)] == [BOOK[:100] + BOOK[200:], [1, 2]]
    assert [row["labels"].count(-100) for row in mask_seen(held, trained)] == [100, 0]


@pytest.mark.parametrize("streams", [False, True])
def test_pairs_are_copies_only_if_every_part_is(streams):
    pairs = [{"prompt_ids": [1, 2], "chosen_ids": [3], "rejected_ids": [n]} for n in (4, 5)]
    data = datasets.Dataset.from_list(pairs)
    assert list(without_copies(data.to_iterable_dataset() if streams else data, data.select([0]))) == pairs[1:]
