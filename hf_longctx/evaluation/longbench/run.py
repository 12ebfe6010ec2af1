"""Runs LongBench's records through a model, and scores predictions."""

import json
import os
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from hf_longctx.evaluation.baselines import STRATEGIES, Question
from hf_longctx.evaluation.longbench.metrics import chinese_tokenizer
from hf_longctx.evaluation.longbench.records import Record, Records, check_prompts, read_tasks
from hf_longctx.evaluation.longbench.tasks import TASKS
from hf_longctx.evaluation.reader import LONGEST, REPORT_VERSION, Reader, Report, UnreadError
from hf_longctx.messages import InputError, logger, unknown
from hf_longctx.ops.doctor import versions


def measure_longbench(
    reader: Reader,
    records: Records,
    *,
    strategies: Sequence[str] = ("truncate",),
    window: int | None = None,
    prompts: Mapping[str, str] | None = None,
    predictions: str | os.PathLike | None = None,
    data: Any = None,
) -> Report:
    """`records` come from `load_longbench`. `window` is by default the length that the model states.

    `prompts` replace ours, task by task. The folder `predictions` gets LongBench's files, for each strategy.
    The report's `scores` are those of the first strategy.
    """
    strategies, prompts = check_run(records, strategies), check_prompts(dict(prompts or {}))
    window = window or reader.context_length or LONGEST
    if prompts and (ours := [task for task in records if task not in prompts]):
        logger.warning(f"No prompt is given for {', '.join(ours)}, so ours is used.")

    def predict(strategy: str, name: str, record: Record) -> Record:
        task, kept = TASKS[name], {key: record.get(key) for key in ("answers", "all_classes", "length", "_id")}
        prompt = prompts.get(name, task.prompt)
        question = Question(record["context"], record["input"], prompt, task.max_new_tokens, task.chat)
        try:
            answer = vars(STRATEGIES[strategy](reader, question, window)).copy()
        except UnreadError as error:
            return {"pred": None, **kept, "unread": error.reason}
        return {"pred": answer.pop("text"), **kept, **answer}

    results = {}
    with tqdm(
        desc=f"LongBench, {reader.name}", total=len(strategies) * sum(map(len, records.values())), unit="record"
    ) as bar:
        for strategy in strategies:
            found: Records = {name: [] for name in records}
            for name, given in records.items():
                for record in given:
                    found[name].append(predict(strategy, name, record))
                    bar.update()
                if predictions is not None and given:
                    Path(predictions, strategy).mkdir(parents=True, exist_ok=True)
                    lines = "".join(json.dumps(line) + "\n" for line in found[name])
                    Path(predictions, strategy, f"{name}.jsonl").write_text(lines, encoding="utf-8")
            results[strategy] = _scored(found)
    settings = {"chat": reader.chat, "window": window, "prompts": "given" if prompts else "default"}
    return reader.describe("longbench", data) | settings | _summary(results)


def check_run(records: Records, strategies: Sequence[str]) -> list[str]:
    """What can fail without a model. Returns the strategies' names."""
    names = list(dict.fromkeys(name.lower().replace("-", "_") for name in strategies))
    for name in set(names) - STRATEGIES.keys():
        raise unknown("strategy", name, STRATEGIES)
    if not names or not any(records.values()):
        raise InputError("There is no record, or no strategy, to run.")
    if any(TASKS[task].needs_jieba for task in records):
        chinese_tokenizer()
    return names


def score_predictions(folder: str | os.PathLike) -> Report:
    """Of files in LongBench's format, from any tool. Without jieba, the tasks that need it get no score."""
    found = read_tasks(Path(folder), (), ("pred",))
    if chinese := [task for task in found if TASKS[task].needs_jieba]:
        try:
            chinese_tokenizer()
        except InputError as error:
            if len(chinese) == len(found):
                raise
            logger.warning(f"Not scored: {', '.join(chinese)}. {error}")
            found |= {task: [record | {"unread": "no_jieba"} for record in found[task]] for task in chinese}
    about = {
        "name": Path(folder).resolve().name,
        "model": None,
        "revision": None,
        "data": os.fspath(folder),
        "seed": None,
    }
    header = {"format_version": REPORT_VERSION, "kind": "longbench", **about, "versions": versions()}
    return header | _summary({"predictions": _scored(found)})


def _scored(found: Records) -> dict[str, dict[str, Any]]:
    rows = {}
    for name, records in found.items():
        read = [record for record in records if not record.get("unread")]
        scores = [TASKS[name].score(r["pred"], r["answers"], r["all_classes"] or ()) for r in read]
        rows[name] = {
            "score": round(statistics.fmean(scores), 2) if scores else None,
            "records": len(read),
            "unread": dict(Counter(record["unread"] for record in records if record.get("unread"))),
            "cut_records": sum(bool(record.get("cut_tokens")) for record in read),
            **{cost: sum(record.get(cost, 0) for record in read) for cost in ("cut_tokens", "prompt_tokens", "calls")},
        }
    return rows


def _summary(results: dict[str, dict[str, dict[str, Any]]]) -> Report:
    return {"scores": {task: row["score"] for task, row in next(iter(results.values())).items()}, "strategies": results}
