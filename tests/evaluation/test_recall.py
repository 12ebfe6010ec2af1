"""The rows of the recall measure, and their scores."""

import re

import pytest

import hf_longctx as lc
from hf_longctx.data.encode import Encoder
from hf_longctx.evaluation import load_questions, measure_recall
from hf_longctx.evaluation.quiz.items import Item
from hf_longctx.evaluation.quiz.texts import cut_texts
from hf_longctx.evaluation.tasks import KINDS
from tests.evaluation.solver import Solver, prose
from tests.helpers import SHARED, tokenizer

ENCODER = Encoder(tokenizer())
DOCUMENTS = [{"input_ids": ENCODER.plain(prose(8000))}]
TEXTS = [f"{prose(12, n)} Box{n} has the code {7000 + n}. {prose(12, -n)}" for n in range(90)]
ITEMS = [Item(f"row {n}", text, f"Which code has Box{n}?", [str(7000 + n)]) for n, text in enumerate(TEXTS)]


def own_results(row):
    return [result for result in row["results"] if result["kind"] == "own"]


@pytest.mark.parametrize("chat", [False, True])
def test_every_kind_can_be_answered_from_its_row_and_not_without_its_sources(chat):
    solver = Solver(chat=chat)
    report = measure_recall(solver, DOCUMENTS, questions=ITEMS, lengths=[5000, 9001], samples=6)
    for row in report["lengths"]:
        assert {kind: found["score"] for kind, found in row["kinds"].items()} == dict.fromkeys([*KINDS, "own"], 100)
    assert [size for _, size in solver.rows[:24]] == [5000] * 12 + [9001] * 12
    assert report["lengths"][0]["results"] == report["lengths"][1]["results"]  # the same questions at the same depths
    assert 10 < report["floors"].pop("passages") < 40 and set(report["floors"].values()) == {0}
    assert all(text.startswith("[user]") == chat for text, _ in solver.rows)


def test_look_ups_have_words_and_numbers_as_values():
    (row,) = measure_recall(Solver(), DOCUMENTS, lengths=[5000], samples=1)["lengths"]
    for kind in ("prose", "code", "records"):
        assert {result["answers"][0].isdigit() for result in row["results"] if result["kind"] == kind} == {False, True}


def test_scores_by_depth_show_how_far_a_reader_reaches():
    (row,) = measure_recall(Solver(3600), DOCUMENTS, questions=ITEMS, lengths=[9000], samples=4)["lengths"]
    for kind in ("prose", "code", "records", "reworded", "own"):
        found = row["kinds"][kind]
        assert [found["depths"][quarter]["score"] for quarter in (0, 1, 3)] == [0, 0, 100]
        assert found["interval"][0] < found["score"] < found["interval"][1]


def test_kinds_take_turns_in_short_rows():
    (row,) = measure_recall(Solver(), DOCUMENTS, lengths=[400], samples=8)["lengths"]
    assert set(row["kinds"]) == set(KINDS) and {found["score"] for found in row["kinds"].values()} == {100}


def test_no_document_ends_inside_a_row():
    solver, documents = Solver(), [{"input_ids": ids} for ids in ENCODER.texts([prose(40, n) for n in range(40)])]
    measure_recall(solver, documents, lengths=[6000], samples=1)
    assert "<end>" not in solver.rows[0][0]


def test_short_texts_lie_end_to_end_and_no_question_is_asked_twice():
    solver = Solver()
    (row,) = measure_recall(solver, DOCUMENTS, questions=ITEMS, lengths=[6000], samples=4)["lengths"]
    asked = [result["answers"][0] for result in own_results(row)]
    assert len(set(asked)) == len(asked) > 40
    for text, _ in solver.rows[1:8:2]:
        boxes = [int(number) for number in re.findall(r"Box(\d+) has the", text)]
        assert len(boxes) > 25 and boxes == [(boxes[0] + step) % 90 for step in range(len(boxes))]
        assert text.count("Answer: 7") == 1  # the worked example, from a passage that has one question


def test_a_question_about_a_long_text_keeps_the_passage_that_answers_it():
    items = [item._replace(context="\n".join(TEXTS)) for item in ITEMS[::9]]
    report = measure_recall(Solver(), DOCUMENTS, questions=items, lengths=[1500, 6000], samples=5)
    assert [{result["score"] for result in own_results(row)} for row in report["lengths"]] == [{100}, {100}]


@pytest.mark.parametrize("language", ["en", "vi"])
def test_xquad_is_read_whole(language):
    if not (path := SHARED / "questions" / f"xquad.{language}.json").exists():
        pytest.skip("no shared data")
    items = load_questions(path)
    assert len(items) == path.read_text("utf-8").count('"question"')
    assert len({item.context for item in items}) == 120 and all(i.answers[0] in i.context for i in items)


def test_too_little_text_or_room(caplog):
    with pytest.raises(lc.InputError, match="Give more text"):
        measure_recall(Solver(), DOCUMENTS, lengths=[100_000])
    with pytest.raises(lc.InputError, match="too short"):
        measure_recall(Solver(), DOCUMENTS, lengths=[64])
    assert cut_texts([{"input_ids": [1, 2, 3]}, {"input_ids": [4, 5]}], 4, 2) == [[1, 2, 3, 4], [2, 3, 4, 5]]
    assert "share some" in caplog.text
