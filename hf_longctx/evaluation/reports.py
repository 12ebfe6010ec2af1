"""Reports on disk: a run's folder, and the section that they make in a model card."""

import json
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from hf_longctx.checkpoints.output import check_unused, write_json
from hf_longctx.evaluation.plots import PLOTS
from hf_longctx.evaluation.reader import REPORT_VERSION, Report
from hf_longctx.evaluation.tables import headline, table
from hf_longctx.hub.folder import update_card
from hf_longctx.hub.names import public_name
from hf_longctx.messages import InputError, say_once

JOURNAL, REPORT = "journal.jsonl", "report.json"


def check_run_folder(folder: Path) -> None:
    """It is new, or an earlier run's."""
    if folder.suffix.lower() in (".json", ".jsonl", ".png") and not folder.is_dir():
        raise InputError(f"--output is a folder, which gets {REPORT} and a plot. {folder} looks like a file.")
    if not (folder / JOURNAL).is_file():
        check_unused(folder)


def save_report(report: Report, folder: Path) -> Report:
    write_json(folder / REPORT, report)
    _plot_if_possible([report], folder / f"{report['kind']}.png")
    return report | {"output_dir": str(folder)}


def read_reports(paths: Sequence[Path]) -> dict[str, list[Report]]:
    """By kind. A path is a report, or the folder of its run."""
    found: dict[str, list[Report]] = {}
    for path in (path / REPORT if path.is_dir() else path for path in paths):
        try:
            report = json.loads(path.read_bytes())
            newer = report["format_version"] > REPORT_VERSION
            if not newer:  # it has all that is shown of it
                table([report | {name: report[name] for name in ("name", "revision", "data", "seed")}])
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise InputError(f"{path} is not a report of hf-longctx eval.") from None
        if newer:
            raise InputError(f"{path} has a newer format than this hf_longctx reads. Upgrade hf_longctx.")
        found.setdefault(report["kind"], []).append(report)
    for kind, reports in found.items():
        if len({json.dumps([report["data"], report["seed"]]) for report in reports}) > 1 and kind != "longbench":
            say_once(f"The {kind} reports differ in their data or seed, so they may not be comparable.")
    return found


def add_matching(folder: Path, found: dict[str, list[Report]], revision: str) -> None:
    """Of each kind, one report must be on the model in `folder` as it is now, and not on an extension of it."""
    own = {
        kind: [r for r in group if r["revision"] == revision and not r.get("extended")] for kind, group in found.items()
    }
    for kind in (kind for kind, matching in own.items() if not matching):
        raise InputError(f"None of the {kind} reports is on the model that is in {folder} now.")
    for kind, group in found.items():
        add_to_card(folder, group, own[kind][-1])


def add_to_card(folder: Path, reports: Sequence[Report], own: Report) -> None:
    """`own` is the report on the model in `folder`. The others stand beside it, and all are of one kind."""
    kind, data = own["kind"], own["data"] if isinstance(own["data"], list) else [own["data"]]
    update_card(folder)  # or refuse, before a plot is written
    plot = f"{kind}.png" if _plot_if_possible(reports, folder / f"{kind}.png") else None
    names = ", ".join(public_name(str(name)) for name in data if name) or "unnamed text"
    section = table(reports)._asdict() | {"data": names, "plot": plot, "metrics": headline(own)}
    section |= {"sentence": own["sentence"]} if kind == "verdict" else {}
    update_card(folder, evaluations={kind: section})


def _plot_if_possible(reports: Sequence[Report], path: Path) -> bool:
    if not find_spec("matplotlib"):
        say_once('No plot is drawn, since matplotlib is missing. Install the plot extra: pip install ".[plot]"')
        return False
    PLOTS[reports[0]["kind"]](reports, path)
    return True
