"""Reports as one table, side by side, and as a few named numbers. The terminal and the model card share both."""

import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from hf_longctx.evaluation.reader import UNREAD, Report
from hf_longctx.evaluation.recall import KINDS

_NONE = "–"
_REASONS = UNREAD | {"no_jieba": "Chinese, and jieba is not installed"}
_RECALL_NOTE = "Scores are percentages, with 95% intervals. A depth of 0% is the beginning of the text."


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str]


def table(reports: Sequence[Report]) -> Table:
    """The reports are of one kind."""
    return _TABLES[reports[0]["kind"]](reports)


def headline(report: Report) -> dict[str, float]:
    if report["kind"] == "perplexity":
        numbers = {"perplexity": report["perplexity"], "short_perplexity": report["short_perplexity"]}
        numbers |= {f"perplexity_{row['begin']}_{row['end']}": row["perplexity"] for row in report["positions"]}
    elif report["kind"] == "retrieval":
        numbers = {"effective_length": report["effective_length"] or 0}
        numbers |= {f"retrieval_{row['length']}": row["score"] for row in report["lengths"]}
    elif report["kind"] in ("recall", "verdict"):
        rows = report["lengths"] if report["kind"] == "recall" else [report["final"]]
        numbers = {f"{kind}_{row['length']}": row[kind]["score"] for row in rows for kind in KINDS}
    else:
        numbers = {
            f"{task}_{way}": row["score"] for way, rows in report["strategies"].items() for task, row in rows.items()
        }
    return {name: value for name, value in numbers.items() if value is not None}


def _perplexity(reports: Sequence[Report]) -> Table:
    columns, notes = [], []
    for report in reports:
        spans = report["positions"]
        column = {f"{row['begin']:,}–{row['end']:,}": f"{row['perplexity']:,.2f}" for row in spans}
        column["all"] = f"{report['perplexity']:,.2f}"
        if report["short_length"]:
            column[f"in pieces of {report['short_length']:,}"] = f"{report['short_perplexity']:,.2f}"
        columns.append(column)
        notes.append("Documents: {documents:,}. Predicted tokens: {tokens:,}.".format(**report))
        if report["cut_tokens"]:
            notes.append("{cut_tokens:,} tokens lay beyond {length:,} and were not read.".format(**report))
        notes += _unread(report["name"], [report]) + _beyond(report, spans[-1]["end"])
    return _joined("Perplexity by position", "positions", [report["name"] for report in reports], columns, notes)


def _retrieval(reports: Sequence[Report]) -> Table:
    def tokens(length: int | None) -> str:
        return f"{length:,}" if length else "none"

    columns, notes = [], []
    for report in reports:
        tasks = list(dict.fromkeys(row["task"] for row in report["tasks"]))
        column = {f"{row['length']:,}": _score(row) for row in report["lengths"]}
        column["effective length"] = tokens(report["effective_length"])
        column["its interval"] = " to ".join(map(tokens, report["effective_length_interval"]))
        columns.append(column | {f"{r['task']}, {r['length']:,}": _score(r) for r in report["tasks"] if len(tasks) > 1})
        notes.append(
            f"Tasks: {', '.join(tasks)}. Seed: {report['seed']}. Intervals are 95%. "
            f"The effective length is the longest that scores {report['threshold']:g} or more."
        )
        read = [row["length"] for row in report["lengths"] if row["samples"]]
        notes += _unread(report["name"], report["lengths"]) + _beyond(report, max(read, default=0))
    return _joined("Retrieval score by length", "tokens", [report["name"] for report in reports], columns, notes)


def _recall(reports: Sequence[Report]) -> Table:
    names, columns, notes = [], [], []
    for report in reports:
        for row in report["lengths"]:
            names.append(f"{report['name']} at {row['length']:,}")
            columns.append(_recall_column(row))
        notes.append("Rows of each length: {samples:,}. Seed: {seed}. ".format(**report) + _RECALL_NOTE)
        notes += _unread(report["name"], report["lengths"]) + _beyond(report, report["lengths"][-1]["length"])
    return _joined("Recall", "", names, columns, notes)


def _verdict(reports: Sequence[Report]) -> Table:
    """The original of the first report, and the final model of each."""
    first, names, columns = reports[0], [], []
    for name, row in [("original", first["original"]), *((report["name"], report["final"]) for report in reports)]:
        names.append(f"{name} at {row['length']:,}")
        short = {f"perplexity on {first['short_length']:,} tokens": f"{row['short_perplexity']:,.2f}"}
        columns.append(_recall_column(row) | short)
    return _joined("Verdict", "", names, columns, [_RECALL_NOTE, *(report["sentence"] for report in reports)])


def _recall_column(row: Report) -> dict[str, str]:
    column = {}
    for kind in KINDS:
        column[kind] = _score(row[kind])
        parts = (part for part in row[kind]["depths"] if part["samples"])
        column |= {f"{kind}, {part['begin']:.0%}–{part['end']:.0%} deep": _score(part) for part in parts}
    last = "not read" if row["last_perplexity"] is None else f"{row['last_perplexity']:,.2f}"
    return column | {f"perplexity of the last {row['last_tokens']:,}": last}


def _score(row: dict[str, Any]) -> str:
    if row["score"] is None:
        return "not read"
    return f"{row['score']:.0f} ({row['interval'][0]:.0f}–{row['interval'][1]:.0f}), n={row['samples']}"


def _longbench(reports: Sequence[Report]) -> Table:
    names, columns, notes = [], [], []
    for report in reports:
        for strategy, rows in report["strategies"].items():
            names.append(strategy if len(reports) == 1 else f"{report['name']}, {strategy}")
            scores = [row["score"] for row in rows.values()]
            column = {
                task: "not scored" if r["score"] is None else f"{r['score']:.2f}, n={r['records']}"
                for task, r in rows.items()
            }
            columns.append(column | {"average": _NONE if None in scores else f"{statistics.fmean(scores):.2f}"})
            records, tokens = (sum(row[name] for row in rows.values()) for name in ("cut_records", "cut_tokens"))
            if records:
                notes.append(
                    f"{names[-1]}: {records:,} records lost {tokens:,} tokens, to fit in {report['window']:,}."
                )
            notes += _unread(names[-1], rows.values())
    return _joined("LongBench", "task", names, columns, notes)


def _joined(title: str, corner: str, names: list[str], columns: list[dict[str, str]], notes: list[str]) -> Table:
    """Rows that begin with a number come first, in its order."""
    labels = list(dict.fromkeys(label for column in columns for label in column))
    number = {label: label.partition("–")[0].replace(",", "") for label in labels}
    labels.sort(key=lambda label: (label == "average", int(number[label]) if number[label].isdigit() else float("inf")))
    rows = [[label, *(column.get(label, _NONE) for column in columns)] for label in labels]
    return Table(title, [corner, *names], rows, list(dict.fromkeys(notes)))


def _unread(name: str, rows: Iterable[dict[str, Any]]) -> list[str]:
    counts = sum((Counter(row["unread"]) for row in rows), Counter())
    return [f"{name}: {count:,} inputs have no score, being {_REASONS.get(why, why)}." for why, count in counts.items()]


def _beyond(report: Report, longest: int) -> list[str]:
    if longest <= (report["context_length"] or longest):
        return []
    return ["{name}: the model states {context_length:,} tokens, and was read beyond that.".format(**report)]


_TABLES = {
    "perplexity": _perplexity,
    "retrieval": _retrieval,
    "recall": _recall,
    "verdict": _verdict,
    "longbench": _longbench,
}
