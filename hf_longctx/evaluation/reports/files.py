"""Saves and reads reports, and puts them in a model card."""

import itertools
import json
import shutil
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple, TypeGuard

from hf_longctx.evaluation.perplexity import PerplexityReport
from hf_longctx.evaluation.reports import plots, tables
from hf_longctx.evaluation.reports.migration import migrated
from hf_longctx.hub.folder import FACTS, read_json, update_card
from hf_longctx.hub.names import public_name
from hf_longctx.inference.reader import REPORT_VERSION, Report
from hf_longctx.messages import InputError, say_once
from hf_longctx.outputs.whole import check_unused, whole_folder, write_json

JOURNAL, REPORT = "journal.jsonl", "report.json"
# A perplexity on fewer tokens is mostly chance, and so it stays off a card.
_FEWEST_TOKENS, _FEWEST_IN_A_SPAN = 100, 16


class View(NamedTuple):
    """How several reports of one kind are shown."""

    table: Callable[..., tables.Table]
    plot: Callable[..., None]


VIEWS = {
    "perplexity": View(tables.perplexity_table, plots.plot_perplexity),
    "retrieval": View(tables.retrieval_table, plots.plot_retrieval),
    "recall": View(tables.recall_table, lambda found, path: plots.plot_recall(tables.recall_results(found), path)),
    "verdict": View(tables.verdict_table, lambda found, path: plots.plot_recall(tables.verdict_results(found), path)),
    "longbench": View(tables.longbench_table, plots.plot_longbench),
    "qa": View(tables.qa_table, plots.plot_qa),
}


def table(reports: Sequence[Report]) -> tables.Table:
    return VIEWS[reports[0]["kind"]].table([migrated(report) for report in reports])


def plot(reports: Sequence[Report], path: Path) -> None:
    VIEWS[reports[0]["kind"]].plot([migrated(report) for report in reports], path)


def headline(report: Report) -> dict[str, float]:
    return {name: value for name, value in table([report]).numbers.items() if value is not None}


def check_run_folder(folder: Path) -> None:
    """Refuse a folder that is neither new nor an earlier evaluation's."""
    if folder.suffix.lower() in (".json", ".jsonl", ".png") and not folder.is_dir():
        raise InputError(f"--output is a folder, which gets {REPORT} and a plot. {folder} looks like a file.")
    if not (folder / JOURNAL).is_file():
        check_unused(folder)


def save_report(report: Report, folder: Path, predictions: Path) -> Report:
    """Save a report with its plot and any predictions. If `folder` holds another report, use a subfolder."""
    places = itertools.chain([folder], (folder / f"run-{number}" for number in itertools.count(2)))
    text = json.dumps(report, indent=2)
    place = next(p for p in places if not (p / REPORT).exists() or (p / REPORT).read_bytes().strip() == text.encode())
    if place != folder:
        say_once(f"{folder} holds the report of another evaluation, so this one is saved in {place}.")
    place.mkdir(exist_ok=True)
    if predictions.is_dir():
        with whole_folder(place / "predictions") as staged:
            shutil.copytree(predictions, staged, dirs_exist_ok=True)
    write_json(place / REPORT, report)
    _plot_if_possible([report], place / f"{report['kind']}.png")
    return report | {"output_dir": str(place)}


def read_reports(paths: Sequence[Path]) -> dict[str, list[Report]]:
    """Read reports, and group them by kind.

    A path is a report, or a folder that stands for all of its runs. A model's folder stands for its verdict.
    """
    found: dict[str, list[Report]] = {}
    files = ([path / REPORT, *sorted(path.glob(f"run-*/{REPORT}"))] if path.is_dir() else [path] for path in paths)
    for path in itertools.chain(*files):
        report = _read_report(path)
        found.setdefault(report["kind"], []).append(report)
    for kind, reports in found.items():
        if len({json.dumps([report["data"], report["seed"]]) for report in reports}) > 1 and kind != "longbench":
            say_once(f"The {kind} reports differ in their data or seed, so they may not be comparable.")
    return found


def _read_report(path: Path) -> Report:
    beside_a_model = path.name == REPORT and (path.parent / FACTS).is_file()
    if beside_a_model and not (path.is_file() and read_json(path).get("verdict")):
        raise InputError(f"The model in {path.parent} has no verdict. Measure it with eval recall.")
    try:
        saved = json.loads(path.read_bytes())
        report = saved.get("verdict", saved)  # train and extend keep their verdict under this key
        newer = report["format_version"] > REPORT_VERSION
        if not newer:  # it has all that is shown of it
            table([report | {name: report[name] for name in ("name", "revision", "data", "seed")}])
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise InputError(f"{path} is not a report of hf-longctx eval.") from None
    if newer:
        raise InputError(f"{path} has a newer format than this hf_longctx reads. Upgrade hf_longctx.")
    return report


def add_matching(folder: Path, found: dict[str, list[Report]], revision: str) -> None:
    """Add each kind of report to a card. One of each must be on the model as it is now, with no further extension."""
    own = {
        r["kind"]: r for r in itertools.chain(*found.values()) if r["revision"] == revision and not r.get("extended")
    }
    if missing := [kind for kind in found if kind not in own]:
        raise InputError(f"None of the {missing[0]} reports is on the model that is in {folder} now.")
    if any(map(is_mostly_chance, itertools.chain(*found.values()))):
        raise InputError("A card takes no perplexity that rests on so few tokens. Measure more text.")
    for kind, group in found.items():
        add_to_card(folder, group, own[kind])


def is_mostly_chance(report: Report) -> bool:
    """Whether this is a perplexity that rests on too few tokens for a card."""
    if not _is_perplexity(report):
        return False
    return report["tokens"] < _FEWEST_TOKENS or not _without_thin_spans(report)["positions"]


def _is_perplexity(report: Report) -> TypeGuard[PerplexityReport]:
    return report["kind"] == "perplexity"


def _without_thin_spans(report: PerplexityReport) -> PerplexityReport:
    return report | {"positions": [span for span in report["positions"] if span["tokens"] >= _FEWEST_IN_A_SPAN]}


def add_to_card(folder: Path, reports: Sequence[Report], own: Report) -> None:
    """Add reports of one kind to the card in `folder`. `own` is the one on that folder's model."""
    kind, data = own["kind"], own["data"] if isinstance(own["data"], list) else [own["data"]]
    update_card(folder)  # or refuse, before a plot is written
    reports = [_without_thin_spans(report) if _is_perplexity(report) else report for report in reports]
    image = f"{kind}.png" if _plot_if_possible(reports, folder / f"{kind}.png") else None
    names = ", ".join(public_name(str(name)) for name in data if name) or "unnamed text"
    section = table(reports)._asdict() | {"data": names, "plot": image, "metrics": headline(own)}
    del section["numbers"]
    section |= {"sentence": own.get("sentence")} if "sentence" in own else {}
    update_card(folder, evaluations={kind: section})


def _plot_if_possible(reports: Sequence[Report], path: Path) -> bool:
    if not find_spec("matplotlib"):
        say_once('No plot is drawn, since matplotlib is missing. Install the plot extra: pip install ".[plot]"')
        return False
    plot(reports, path)
    return True
