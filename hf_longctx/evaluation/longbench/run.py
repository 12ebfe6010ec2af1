"""Runs LongBench's records through a model, and scores predictions."""

import itertools
import json
import os
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NotRequired, TypedDict

from hf_longctx.evaluation.longbench.metrics import chinese_tokenizer
from hf_longctx.evaluation.longbench.records import Record, Records, check_prompts, read_tasks
from hf_longctx.evaluation.longbench.tasks import TASKS
from hf_longctx.inference.baselines import STRATEGIES, Question
from hf_longctx.inference.reader import LONGEST, DataNames, Reader, Report, UnreadError, report_header
from hf_longctx.messages import InputError, check_known, logger, progress


class TaskScore(TypedDict):
    score: float | None
    records: int
    unread: dict[str, int]
    cut_records: int
    cut_tokens: int
    prompt_tokens: int
    calls: int


class LongBenchReport(Report):
    scores: dict[str, float | None]  # of the first strategy
    strategies: dict[str, dict[str, TaskScore]]
    chat: NotRequired[bool]
    window: NotRequired[int]
    prompts: NotRequired[str]
    limit: NotRequired[int | None]
    excluded: NotRequired[list[str]]


def measure_longbench(
    reader: Reader,
    records: Records,
    *,
    strategies: Sequence[str] = ("truncate",),
    window: int | None = None,
    prompts: Mapping[str, str] | None = None,
    predictions: str | os.PathLike | None = None,
    data: DataNames = None,
) -> LongBenchReport:
    """Answer and score the records of `load_longbench`. `window` is by default the length that the model states.

    `prompts` replace ours, task by task. The folder `predictions` gets LongBench's files, for each strategy.
    """
    strategies, prompts = check_run(records, strategies), check_prompts(prompts or {})
    window = window or reader.context_length or LONGEST
    if prompts and (ours := [task for task in records if task not in prompts]):
        logger.warning(f"No prompt is given for {', '.join(ours)}, so ours is used.")

    def predict(strategy: str, name: str, record: Record) -> Record:
        task, prompt = TASKS[name], prompts.get(name, TASKS[name].prompt)
        kept = Record(answers=record["answers"], all_classes=record.get("all_classes"), length=record.get("length"))
        kept |= {"_id": record.get("_id"), "pred": None}
        question = Question(record["context"], record["input"], prompt, task.max_new_tokens, task.chat)
        try:
            answer = STRATEGIES[strategy](reader, question, window)
        except UnreadError as error:
            return kept | {"unread": error.reason}
        kept |= {"prompt_tokens": answer.prompt_tokens, "cut_tokens": answer.cut_tokens, "calls": answer.calls}
        return kept | {"pred": answer.text}

    results: dict[str, dict[str, TaskScore]] = {strategy: {} for strategy in strategies}
    for strategy, name in itertools.product(strategies, records):
        with progress(records[name], f"{name}, {strategy}", unit="record") as given:
            found = [predict(strategy, name, record) for record in given]
        results[strategy][name] = _score(name, found)
        if predictions is not None and found:
            Path(predictions, strategy).mkdir(parents=True, exist_ok=True)
            Path(predictions, strategy, f"{name}.jsonl").write_text("".join(f"{json.dumps(r)}\n" for r in found))
    report = _report(reader.describe("longbench", data), results)
    return report | {"chat": reader.chat, "window": window, "prompts": "given" if prompts else "default"}


def check_run(records: Records, strategies: Sequence[str]) -> list[str]:
    """Check all that can be checked without a model, and return the strategies' names."""
    names = list(dict.fromkeys(name.lower().replace("-", "_") for name in strategies))
    check_known("strategy", names, STRATEGIES)
    if not names or not any(records.values()):
        raise InputError("There is no record, or no strategy, to run.")
    if any(TASKS[task].needs_jieba for task in records):
        chinese_tokenizer()
    return names


def score_predictions(folder: str | os.PathLike) -> LongBenchReport:
    """Score predictions in LongBench's format, from any tool. Without jieba, the tasks that need it get no score."""
    found = read_tasks(Path(folder), (), ("pred",))
    if chinese := [task for task in found if TASKS[task].needs_jieba]:
        try:
            chinese_tokenizer()
        except InputError as error:
            if len(chinese) == len(found):
                raise
            logger.warning(f"Not scored: {', '.join(chinese)}. {error}")
            found |= {task: [record | {"unread": "no_jieba"} for record in found[task]] for task in chinese}
    header = report_header("longbench", Path(folder).resolve().name, os.fspath(folder))
    return _report(header, {"predictions": {task: _score(task, records) for task, records in found.items()}})


def _score(task: str, predictions: list[Record]) -> TaskScore:
    read = [record for record in predictions if not record.get("unread")]
    scores = [TASKS[task].score(r["pred"] or "", r["answers"], r["all_classes"] or ()) for r in read]
    return {
        "score": round(statistics.fmean(scores), 2) if scores else None,
        "records": len(read),
        "unread": dict(Counter(reason for record in predictions if (reason := record.get("unread")))),
        "cut_records": sum(bool(record.get("cut_tokens")) for record in read),
        "cut_tokens": sum(record.get("cut_tokens", 0) for record in read),
        "prompt_tokens": sum(record.get("prompt_tokens", 0) for record in read),
        "calls": sum(record.get("calls", 0) for record in read),
    }


def _report(header: Report, results: dict[str, dict[str, TaskScore]]) -> LongBenchReport:
    first = next(iter(results.values()))
    return {**header, "scores": {task: row["score"] for task, row in first.items()}, "strategies": results}
