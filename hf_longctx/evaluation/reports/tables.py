"""Lays reports of one kind side by side in a table, for the terminal and for the model card."""

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hf_longctx.evaluation.intervals import Score
from hf_longctx.evaluation.judging import in_percent
from hf_longctx.evaluation.longbench.run import LongBenchReport
from hf_longctx.evaluation.perplexity import PerplexityReport
from hf_longctx.evaluation.qa import TUNED, QaReport
from hf_longctx.evaluation.recall import Recall, RecallReport
from hf_longctx.evaluation.retrieval import RetrievalReport
from hf_longctx.evaluation.verdict import VerdictReport
from hf_longctx.inference.reader import UNREAD, Report

_NONE = "–"
_REASONS = UNREAD | {"no_jieba": "Chinese, and jieba is not installed"}
_RECALL_NOTE = "Scores are percentages. The floor is the score without the sources. Intervals are 95%."
_CHECKS = {"kept": ("short", "long"), "kept of your own": ("own_short", "own_long")}  # a row of the verdict's table
_RUNNING = ("cache", "reading", "answering")  # how its last rows begin

Column = tuple[str, dict[str, str]]  # its name, and its cells by the labels of their rows
Numbers = dict[str, float | None]


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str]
    numbers: Numbers  # the last report's main results, for logs and for the card's metadata


def perplexity_table(reports: Sequence[PerplexityReport]) -> Table:
    columns, notes = [], []
    for report in reports:
        spans = report["positions"]
        cells = {f"{row['begin']:,}–{row['end']:,}": f"{row['perplexity']:,.2f}" for row in spans}
        cells["all"] = f"{report['perplexity']:,.2f}"
        if report["short_length"]:
            cells[f"in pieces of {report['short_length']:,}"] = f"{report['short_perplexity']:,.2f}"
        columns.append((report["name"], cells))
        notes.append("Documents: {documents:,}. Predicted tokens: {tokens:,}.".format(**report))
        if report["cut_tokens"]:
            notes.append("{cut_tokens:,} tokens lay beyond {length:,} and were not read.".format(**report))
        notes += _unread(report["name"], [report["unread"]]) + _beyond(report, spans[-1]["end"])
    numbers: Numbers = {"perplexity": report["perplexity"], "short_perplexity": report["short_perplexity"]}
    numbers |= {f"perplexity_{row['begin']}_{row['end']}": row["perplexity"] for row in spans}
    return _joined("Perplexity by position", "positions", columns, notes, numbers)


def retrieval_table(reports: Sequence[RetrievalReport]) -> Table:
    columns, notes = [], []
    for report in reports:
        tasks, rows = list(dict.fromkeys(row["task"] for row in report["tasks"])), report["lengths"]
        ends = (report["effective_length"], *report["effective_length_interval"])
        effective, low, high = (f"{length:,}" if length else "none" for length in ends)
        cells = {f"{row['length']:,}": _score(row) for row in rows}
        cells |= {"effective length": effective, "its interval": f"{low} to {high}"}
        cells |= {f"{row['task']}, {row['length']:,}": _score(row) for row in report["tasks"] if len(tasks) > 1}
        columns.append((report["name"], cells))
        notes.append(
            f"Tasks: {', '.join(tasks)}. Seed: {report['seed']}. Intervals are 95%. "
            f"The effective length is the longest that scores {report['threshold']:g} or more."
        )
        longest = max((row["length"] for row in rows if row["samples"]), default=0)
        notes += _unread(report["name"], (row["unread"] for row in rows)) + _beyond(report, longest)
    numbers: Numbers = {"effective_length": report["effective_length"] or 0}
    numbers |= {f"retrieval_{row['length']}": row["score"] for row in rows}
    return _joined("Retrieval score by length", "tokens", columns, notes, numbers)


def recall_results(reports: Sequence[RecallReport]) -> list[tuple[str, Recall]]:
    """Name the result of each model at each length."""
    return [(f"{report['name']} at {row['length']:,}", row) for report in reports for row in report["lengths"]]


def recall_table(reports: Sequence[RecallReport]) -> Table:
    columns, notes = list[Column](), []
    for report in reports:
        rows = report["lengths"]
        columns += _floor_column(report, "floor" if len(reports) == 1 else f"floor of {report['name']}")
        for name, row in recall_results([report]):
            columns.append((name, {kind: _score(score) for kind, score in row["kinds"].items()} | _last_cell(row)))
        notes.append("Rows of each length: {samples:,}. Seed: {seed}. ".format(**report) + _RECALL_NOTE)
        notes += _unread(report["name"], (row["unread"] for row in rows)) + _beyond(report, rows[-1]["length"])
    return _joined("Recall", "", columns, notes, _recall_numbers(rows))


def verdict_results(reports: Sequence[VerdictReport]) -> list[tuple[str, Recall]]:
    """Name the result of each final model, after that of its original. An original that they share stands once."""
    sides = list[tuple[str, Recall]]()
    for number, report in enumerate(reports):
        if name := _original_name(reports, number):
            sides.append((name, report["original"]))
        sides.append((_final_name(report), report["final"]))
    return sides


def verdict_table(reports: Sequence[VerdictReport]) -> Table:
    """A row for each kind, and then the shares that are kept. One verdict alone also shows short rows."""
    columns, notes = list[Column](), [_RECALL_NOTE]
    for number, report in enumerate(reports):
        original, final, checks = report["original"], report["final"], report["checks"]
        short_label = f"perplexity on {report['short_length']:,} tokens"
        if name := _original_name(reports, number):
            columns += _floor_column(report, "floor") if number == 0 else []
            columns.append((name, _verdict_cells(original, {}) | {short_label: f"{original['short_perplexity']:,.2f}"}))
            columns[-1][1].update(_running_cells(report, "original"))
        kept = [
            {label: in_percent(checks[n[far]]) for label, n in _CHECKS.items() if n[far] in checks} for far in (0, 1)
        ]
        if len(reports) == 1 and (short := report.get("final_short")) and short["length"] != final["length"]:
            columns.append((f"{report['name']} at {short['length']:,}", _verdict_cells(short, kept[0])))
        cells = _verdict_cells(final, kept[1]) | {short_label: f"{final['short_perplexity']:,.2f}"}
        columns.append((_final_name(report), cells | _running_cells(report, "final")))
        if others := [kind for kind in final["kinds"] if kind not in report["counted"]]:
            notes.append(f"Not counted for {report['name']}, since the original cannot do them: {', '.join(others)}.")
    numbers = _recall_numbers([final]) | {
        f"{name}_change" if "perplexity" in name else f"kept_{name}": check["value"] for name, check in checks.items()
    }
    table = _joined("Verdict", "", columns, notes + (_sentences(reports) if len(reports) > 1 else []), numbers)
    table.rows.sort(key=lambda row: (row[0].startswith(_RUNNING), row[0].startswith("perplexity"), row[0] in _CHECKS))
    return table


def _original_name(reports: Sequence[VerdictReport], number: int) -> str | None:
    """What a report's original is called, or None if an earlier report has the same."""
    original = reports[number]["original"]
    if any(earlier["original"] == original for earlier in reports[:number]):
        return None
    return ("original" if number == 0 else f"original of {reports[number]['name']}") + f" at {original['length']:,}"


def _final_name(report: VerdictReport) -> str:
    return f"{report['name']} at {report['final']['length']:,}"


def _floor_column(report: RecallReport | VerdictReport, name: str) -> list[Column]:
    return [(name, {kind: f"{floor:.0f}" for kind, floor in report["floors"].items()})] if report["floors"] else []


def _verdict_cells(row: Recall, kept: dict[str, str]) -> dict[str, str]:
    scores = {kind: "not read" if s["score"] is None else f"{s['score']:.0f}" for kind, s in row["kinds"].items()}
    return scores | kept | _last_cell(row)


def _running_cells(report: VerdictReport, side: str) -> dict[str, str]:
    if "running" not in report:
        return {}
    running, length = report["running"][side], report["final"]["length"]
    return {
        f"cache at {length:,} tokens, MB": f"{running['cache_bytes'] / 1e6:,.1f}",
        "reading, tokens a second": f"{running['reading']:,.0f}",
        "answering, tokens a second": f"{running['answering']:,.1f}",
    }


def longbench_table(reports: Sequence[LongBenchReport]) -> Table:
    columns, notes = [], []
    for report in reports:
        numbers: Numbers = {}
        for strategy, rows in report["strategies"].items():
            name = strategy if len(reports) == 1 else f"{report['name']}, {strategy}"
            scores = {task: row["score"] for task, row in rows.items() if row["score"] is not None}
            cells = {t: f"{scores[t]:.2f}, n={rows[t]['records']}" if t in scores else "not scored" for t in rows}
            average = f"{statistics.fmean(scores.values()):.2f}" if len(scores) == len(rows) else _NONE
            columns.append((name, cells | {"average": average}))
            numbers |= {f"{task}_{strategy}": score for task, score in scores.items()}
            if records := sum(row["cut_records"] for row in rows.values()):
                tokens = sum(row["cut_tokens"] for row in rows.values())
                notes.append(f"{name}: {records:,} records lost {tokens:,} tokens, to fit in {report['window']:,}.")
            notes += _unread(name, (row["unread"] for row in rows.values()))
    return _joined("LongBench", "task", columns, notes, numbers)


def qa_table(reports: Sequence[QaReport]) -> Table:
    columns, notes = [], []
    for report in reports:
        scores, short = report["scores"], report["short_prompts"]
        cells = {name: "not read" if score is None else f"{score:.1f}" for name, score in scores.items()}
        for name, gain in report["gains"].items():
            interval = " ({:+.1f} to {:+.1f})".format(*gain["interval"]) if gain["interval"] else ""
            cells[f"gain over {name}"] = f"{gain['mean']:+.1f}{interval}, n={gain['pairs']}" if gain["pairs"] else _NONE
        cells["short answers changed"] = f"{sum(row['original'] != row[TUNED] for row in short)} of {len(short)}"
        columns.append((report["name"], cells))
        notes.append(
            "Metric: {metric}. Window: {window:,} tokens. Scores are percentages, with 95% intervals.".format(**report)
        )
        if unread := sum(result["given"][TUNED] is None for result in report["results"]):
            notes.append(f"{report['name']} could not read the texts of {unread:,} questions, which score 0.")
    notes += _sentences(reports)
    return _joined("Questions about documents", "", columns, notes, {f"qa_{report['metric']}": scores[TUNED]})


def _sentences(reports: Sequence[VerdictReport] | Sequence[QaReport]) -> list[str]:
    """Each report's verdict in words. Where there are several, each begins with its model's name."""
    if len(reports) == 1:
        return [reports[0]["sentence"]]
    return [f"{report['name']}: {report['sentence']}" for report in reports]


def _last_cell(row: Recall) -> dict[str, str]:
    return {"perplexity at the end": "not read" if row["last_perplexity"] is None else f"{row['last_perplexity']:,.2f}"}


def _recall_numbers(rows: Iterable[Recall]) -> Numbers:
    return {f"{kind}_{row['length']}": score["score"] for row in rows for kind, score in row["kinds"].items()}


def _score(row: Score) -> str:
    if row["interval"] is None:
        return "not read"
    return f"{row['score']:.0f} ({row['interval'][0]:.0f}–{row['interval'][1]:.0f}), n={row['samples']}"


def _joined(title: str, corner: str, columns: list[Column], notes: list[str], numbers: Numbers) -> Table:
    """Join columns into a table. Rows whose label begins with a number come first, in its order."""
    labels = list(dict.fromkeys(label for _, cells in columns for label in cells))
    start = {label: label.partition("–")[0].replace(",", "") for label in labels}
    labels.sort(key=lambda label: (label == "average", int(start[label]) if start[label].isdigit() else math.inf))
    rows = [[label, *(cells.get(label, _NONE) for _, cells in columns)] for label in labels]
    return Table(title, [corner, *(name for name, _ in columns)], rows, list(dict.fromkeys(notes)), numbers)


def _unread(name: str, counts: Iterable[dict[str, int]]) -> list[str]:
    total = sum(map(Counter, counts), Counter[str]())
    return [f"{name}: {count:,} inputs have no score, being {_REASONS.get(why, why)}." for why, count in total.items()]


def _beyond(report: Report, longest: int) -> list[str]:
    note = "{name}: the model states {context_length:,} tokens, and was read beyond that."
    return [note.format(**report)] if longest > (report["context_length"] or longest) else []
