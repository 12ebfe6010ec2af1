"""The verdict on a user's own questions."""

import json
import re
import statistics
from pathlib import Path

import pytest

from hf_longctx.cli import main
from hf_longctx.evaluation import load_questions
from hf_longctx.evaluation.qa import Item, measure_qa
from hf_longctx.evaluation.quiz.scoring import METRICS
from hf_longctx.inference.baselines import Question, answer_together, read_whole, truncate
from hf_longctx.inference.reader import Reader, UnreadError
from tests.helpers import tiny, tokenizer

FILLER = "Rain fell on the hills.\n" * 20
ITEMS = [Item(f"row {n}", f"{FILLER}The code is {n}x.\n{FILLER}", "Which code?", ["no", f"{n}x"]) for n in range(100)]
ANSWERS = [{"text": text, "answer_start": 0} for text in ("Kiko", "7", "Kiko")]
QAS = [{"question": "Who?", "answers": ANSWERS}, {"question": "Why?", "answers": [], "is_impossible": True}]
SQUAD = {"version": "2", "data": [{"title": "T", "paragraphs": [{"context": "Text", "qas": QAS}]}]}


def finding(known=lambda n: True):
    def answer(prompt):
        found = re.search(r"code is (\d+)x", prompt)
        return f" {found[1]}x\nQuestion: more" if found and known(int(found[1])) else " unknown"

    return answer


def compared(scripted, original, tuned, items=ITEMS, **options):
    return measure_qa(
        lambda: scripted(original), lambda: scripted(tuned), items, window=300, max_new_tokens=8, **options
    )


def test_each_baseline_is_scored_and_the_interval_is_that_of_the_paired_differences(scripted):
    report = compared(scripted, finding(lambda n: n < 50), finding(lambda n: 10 <= n < 90))
    assert report["scores"] == {"original": 50, "original, truncate": 0, "original, compress": 50, "tuned": 80}
    differences = [-100] * 10 + [0] * 50 + [100] * 40
    half = 1.9842 * statistics.stdev(differences) / 100**0.5  # Student's t for 99 degrees of freedom
    assert report["gains"]["original"]["interval"] == pytest.approx([30 - half, 30 + half], abs=0.01)
    assert report["outcome"] == "better" and "+30.0 points" in report["sentence"]


@pytest.mark.parametrize(
    ("known", "count", "outcome"), [(range(11), 20, "unclear"), ((), 20, "worse"), (range(20), 9, "too_few")]
)
def test_beating_only_truncation_is_not_better(known, count, outcome, scripted):
    report = compared(scripted, finding(lambda n: n < 10), finding(lambda n: n in known), ITEMS[:count])
    assert report["outcome"] == outcome


def test_an_unread_text_is_left_out_for_the_original_and_scores_nothing_for_the_tuned_model(scripted):
    def short_only(prompt):
        if len(prompt) > 300:
            raise UnreadError("too_long", len(prompt))
        return finding()(prompt)

    report = compared(scripted, short_only, short_only, ITEMS[:10])
    assert report["scores"] == {"original": None, "original, truncate": 0, "original, compress": 100, "tuned": 0}
    assert report["outcome"] == "worse" and "original with compress" in report["sentence"]


def test_many_questions_about_few_documents_count_as_few(scripted):
    """The tuned model gains on all 20 questions of one document in three."""
    items = [item._replace(where=f"{item.where}, {n}") for item in ITEMS[:3] for n in range(20)]
    report = compared(scripted, finding(lambda n: n < 2), finding(), items)
    assert report["gains"]["original"]["mean"] == pytest.approx(100 / 3) and report["outcome"] == "unclear"


@pytest.mark.parametrize(
    ("given", "right", "words", "f1", "contains"),
    [
        ("It was the old Harbour master.", "the harbour master", 1, 4 / 7, 1),
        ("A", "A", 1, 1, 1),
        ("B is a good choice", "A", 0, 0, 0),
        ("in 1905", "19", 0, 0, 0),
        ("दान", "दिन", 0, 0, 0),
        ("東京です", "東京", 1, 2 / 3, 1),
        ("Ha\u0300 Nội", "HÀ NỘI", 1, 1, 1),
        ("", "+", 0, 0, 0),
    ],
)
def test_answers_are_compared_in_any_script(given, right, words, f1, contains):
    assert [METRICS[name](given, right) for name in ("words", "f1", "contains")] == pytest.approx([words, f1, contains])


def test_the_original_is_asked_once_about_a_text_that_fits(scripted):
    original, items = scripted(finding()), [ITEMS[0], Item("short", "The code is 7x.", "Which?", ["7x"]), ITEMS[2]]
    report = measure_qa(lambda: original, lambda: scripted(finding()), items, window=300, max_new_tokens=8)
    assert sum("7x" in prompt for prompt, _ in original.prompts) == 1
    assert [result["given"]["original, truncate"] for result in report["results"]] == ["unknown", "7x", "unknown"]


def test_questions_on_one_text_get_the_answers_that_they_get_alone(scripted):
    reader = Reader(tiny(), tokenizer(), chat=True)
    questions = [Question.as_generate_asks(FILLER, asked, 6, chat=True) for asked in ("Who?", "When did it rain?")]
    alone = [read_whole(reader, question).text for question in questions]
    assert answer_together(reader, questions, "whole", 100) == alone and alone[0] != alone[1]

    cut = scripted(finding(), chat=True)
    answer_together(cut, questions, "truncate", 200)
    truncate(cut, questions[1], 200)
    (first, _), (second, size), (_, size_alone) = cut.prompts
    assert size == size_alone == 200 and first.partition("Who?")[0] == second.partition("When did")[0]


def test_the_metrics_and_the_short_prompts(scripted):
    def wordy(prompt):
        return "It is 0X, surely" if "code" in prompt or "egg" in prompt else "unknown"

    f1, contains = (compared(scripted, finding(), wordy, ITEMS[:1], metric=name) for name in ("f1", "contains"))
    assert (f1["scores"]["tuned"], contains["scores"]["tuned"]) == (pytest.approx(100 * 4 / 7), 100)
    assert compared(scripted, finding(), wordy, ITEMS[:1])["scores"]["tuned"] == 100  # brevity gains nothing by default
    assert [row["prompt"] for row in f1["short_prompts"] if row["original"] != row["tuned"]] == [
        "How do I boil an egg?"
    ]


@pytest.mark.parametrize(
    ("name", "content", "columns"),
    [
        ("a.jsonl", '{"context": "Text", "question": "Who?", "answer": ["Kiko", 7]}', {}),
        ("a.json", '[{"context": "Text", "input": "Who?", "answers": ["Kiko", "7"], "length": 1}]', {}),
        ("a.csv", "\ufeffContext;Question;Answers\r\nText;Who?;['Kiko', '7']\r\n", {}),
        (
            "a.jsonl",
            '{"context": "Text", "question": "Who?", "answers": {"text": ["Kiko", "7"]}}',
            {"answer": "answers.text"},
        ),
        ("a.jsonl", '{"context": "Text", "question": "Who?", "answers": {"text": ["Kiko", "7"], "at": [0, 2]}}', {}),
        ("a.json", json.dumps(SQUAD), {}),
    ],
)
def test_forms_of_one_question(name, content, columns, tmp_path):
    (tmp_path / name).write_bytes(content.encode())
    assert [item[1:] for item in load_questions(tmp_path / name, columns)] == [("Text", "Who?", ["Kiko", "7"])]


def test_the_command_gates_saves_and_asks_as_generate_does(cli, capsys):
    cli("extend llama tuned --max-length 128")
    Path("text.txt").write_text("The tide comes in at six.")
    answer = cli("generate tuned --file text.txt --question When? --max-new-tokens 6 --json")["answers"][0][
        "answer"
    ].strip()
    record = {"context": "The tide comes in at six.", "question": "When?", "answer": answer}
    Path("mine.jsonl").write_text(f"{json.dumps(record)}\n" * 10)
    flags = "--data mine.jsonl --max-new-tokens 6 --metric contains --output run"
    assert cli(f"eval qa llama tuned {flags} --require better --json")["scores"]["tuned"] == 100
    shown = cli(f"eval qa llama tuned {flags}")
    assert "differ on 10 of 10 questions" in shown and f"tuned: {answer!r}" in shown and "is better" in shown
    cli("eval compare run --card tuned")
    assert "is better" in Path("tuned/README.md").read_text() and "When?" not in Path("tuned/README.md").read_text()

    with pytest.raises(SystemExit, match="3"):
        main(f"eval qa tuned llama {flags} --require not-worse --json".split())
    assert json.loads(capsys.readouterr().out)["outcome"] == "worse"

    Path("llama/model.safetensors").unlink()
    assert "no folder nowhere/x/y" in cli(f"eval qa llama nowhere/x/y {flags}", fails=True)
    assert "a.txt: there is no field 'context'" in cli("eval qa llama tuned --data texts", fails=True)
