import itertools

import pytest

import hf_longctx as lc

ROW = {"input_ids": [1, 2, 3, 4, 5], "position_ids": [0, 1, 2, 0, 1]}


def collate(examples, **options):
    return {name: values[0].tolist() for name, values in lc.PackingCollator(**options)(examples).items()}


@pytest.mark.parametrize("examples", [[{"input_ids": [1, 2, 3]}, {"input_ids": [4, 5]}], [ROW]])
def test_a_documents_first_token_is_no_label(examples):
    assert collate(examples) == ROW | {"labels": [-100, 2, 3, -100, 5]}


def test_the_real_end_token_stays_a_label_when_it_also_pads():
    batch = collate([{"input_ids": [7, 8, 0, 0, 0], "attention_mask": [1, 1, 1, 0, 0]}, {"input_ids": [9, 0]}])
    assert batch["labels"] == [-100, 8, 0, -100, 0]


def test_across_documents_joins_a_rows_documents_but_not_rows():
    batch = collate([ROW, ROW], across_documents=True)
    assert batch["position_ids"] == [0, 1, 2, 3, 4] * 2 and batch["labels"] == [-100, 2, 3, 4, 5] * 2


def test_pose_makes_one_skip_per_document_and_reaches_the_target():
    ends = set()
    for seed in range(200):
        batch = collate([{"input_ids": list(range(6))}], pose_length=16, seed=seed)
        positions = batch["position_ids"]
        steps = sorted(b - a for a, b in itertools.pairwise(positions))
        assert positions[0] == 0 and steps[:-1] == [1] * 4 and batch["labels"] == [-100, 1, 2, 3, 4, 5]
        ends.add(positions[-1])
    assert ends == set(range(5, 16))
    with pytest.raises(lc.InputError, match="does not fit"):
        collate([ROW], pose_length=2)
