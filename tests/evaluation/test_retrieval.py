import re
from collections import Counter

import pytest
from transformers import AutoTokenizer

import hf_longctx as lc
from hf_longctx.evaluation import Reader, measure_retrieval
from hf_longctx.evaluation.intervals import wilson
from hf_longctx.evaluation.tasks.ruler import TASKS
from tests.helpers import SMOL


def solve(text):
    """Answers every task from the prompt alone."""
    if key := re.search(r"pass key is the number (\d+)", text):
        return key[1]
    if asked := re.search(r"secret codes? for (.*)\?", text):
        return " ".join(
            code for name, code in re.findall(r"code for (\S+) is (\S+)\.", text) if name in asked[1].split(", ")
        )
    text = re.split(r"Answer: .*\n\n", text)[-1]  # after any worked example
    if asked := re.search(r"variables have the value (\d+)", text):
        values = {}
        for name, source in re.findall(r"Let (\w+) = (\w+)\.", text):
            values[name] = values.get(source, source)
        return " ".join(name for name, value in values.items() if value == asked[1])
    top = re.search(r"Which (\d+) words", text)
    return (
        " ".join(
            word
            for word, _ in Counter(re.findall(r" ((?:[b-z][aeiou]){3})\b", text.partition("\n\n")[2])).most_common(
                int(top[1])
            )
        )
        if top
        else ""
    )


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("texts", [(), ["A wave broke. Gulls cried! " * 9, "<end> 雨。" * 3]])
def test_every_task_can_be_solved_and_has_its_exact_length(chat, texts, scripted):
    reader = scripted(solve, chat)
    report = measure_retrieval(reader, lengths=[1801, 2500], tasks=["passkey", "ruler"], samples=1, texts=texts)
    assert {(row["task"], row["score"]) for row in report["tasks"]} == {(task, 100) for task in TASKS}
    assert [size for _, size in reader.prompts] == [result["length"] for result in report["results"]]
    assert report["effective_length"] == 2500 and report["lengths"][0]["samples"] == 60


def test_the_tasks_are_as_hard_as_rulers(scripted):
    def prompt(task, length=6000):
        reader = scripted(solve)
        (result,) = measure_retrieval(reader, lengths=[length], tasks=[task], depths=[0.5], samples=1)["results"]
        return reader.prompts[0][0], result["answers"]

    text, answers = prompt("fwe")
    ranks = [word for word, _ in Counter(text.split("\n\n")[1].split()).most_common(4)]
    assert ranks == ["...", *answers]
    text, answers = prompt("cwe", 12_000)
    counts = Counter(re.findall(r"\d+\. (\w+)", text.split("\n\n")[-2]))
    assert {counts.pop(word) for word in answers} == {30} and set(counts.values()) == {3}
    assert [prompt(task)[0].count("Answer:") for task in ("vt", "cwe", "fwe")] == [2, 2, 1]  # a worked example
    text, (code,) = prompt("niah_single_3")
    assert len(code) == 36 and len(set(text.split(". "))) > 0.9 * len(text.split(". ")) > 20  # prose, and no filler
    keys = re.findall(r"code for (\S+) is", prompt("niah_multikey_2", 50_000)[0])
    assert len(set(keys)) > 0.9 * len(keys) > 900


def test_a_reader_that_sees_only_the_end_fails_where_the_needle_lies_before(scripted):
    report = measure_retrieval(scripted(lambda text: solve(text[-1000:])), lengths=[900, 4000], samples=8)
    assert [row["score"] for row in report["grid"]] == [100] * 5 + [0, 0, 0, 0, 100]
    assert report["effective_length"] == 900 and report["effective_length_interval"] == [900, 900]


@pytest.mark.slow
def test_smollm2_finds_the_needle_unless_a_window_hides_it():
    """One layer passes a token on by one window at most, so 30 layers with a window of 8 reach 210 tokens back."""
    model = lc.from_checkpoint(SMOL, dtype="float32")
    reader, grid = Reader(model, AutoTokenizer.from_pretrained(SMOL)), {"lengths": [320], "depths": [0], "samples": 1}
    assert measure_retrieval(reader, **grid)["lengths"][0]["score"] == 100
    lc.extend_context(model, 8192, "sliding_window", sliding_window=8)
    assert measure_retrieval(reader, **grid)["lengths"][0]["score"] == 0


def test_it_is_seeded(scripted):
    first, again, other = (
        measure_retrieval(scripted(solve), lengths=[500], seed=seed)["results"] for seed in (1, 1, 2)
    )
    assert first == again != other


def test_wilson_intervals_match_newcombe():
    """Table II of Newcombe (1998): 81 of 263, and 0 of 20."""
    assert wilson(100 * 81 / 263, 263) == pytest.approx([25.53, 36.62], abs=0.005)
    assert wilson(0, 20) == pytest.approx([0, 16.11], abs=0.005)


def test_the_command(cli):
    pytest.importorskip("matplotlib")
    out = cli("eval retrieval llama --lengths 400,1k --depths 0,100% --samples 1 --data texts --output run")
    assert "0 (0–66), n=2" in out and "was read beyond that" in out
    assert cli("eval compare run --plot map.svg --json")["retrieval"][0]["effective_length"] is None
    assert "too short for this task" in cli("eval retrieval llama --lengths 20", fails=True)
    assert "Did you mean 'passkey'" in cli("eval retrieval llama --tasks pass_key", fails=True)
    assert "A depth is a number" in cli("eval retrieval llama --depths 50", fails=True)


@pytest.mark.slow
def test_a_real_base_model_answers_with_the_key_and_does_not_describe_it():
    report = measure_retrieval(Reader.load(SMOL, dtype="float32"), lengths=[256], depths=[0.5, 1], samples=1)
    assert report["effective_length"] == 256
