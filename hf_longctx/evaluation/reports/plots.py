"""Draws reports as image files. It needs matplotlib, which is an extra."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Final

import torch.nn.functional as F
from torch import Tensor

from hf_longctx.evaluation.longbench.run import LongBenchReport
from hf_longctx.evaluation.perplexity import PerplexityReport
from hf_longctx.evaluation.qa import QaReport
from hf_longctx.evaluation.recall import Recall
from hf_longctx.evaluation.retrieval import RetrievalReport
from hf_longctx.messages import InputError, check_known
from hf_longctx.outputs.whole import whole_file

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_FORMATS = (".png", ".svg", ".pdf")
_BELOW: Final = "outside lower center"


@contextlib.contextmanager
def figure(path: Path, rows: int = 1, columns: int = 1, size: tuple[float, float] = (7, 4)) -> Iterator[list["Axes"]]:
    """Yield the axes of a new figure, and save it afterwards. Labels are plain text, whatever they hold."""
    check_known("image format", [path.suffix.lower()], _FORMATS)
    try:
        from matplotlib import rc_context
        from matplotlib.figure import Figure
    except ModuleNotFoundError as error:
        raise InputError('Plots need matplotlib. Install the plot extra: pip install ".[plot]"') from error
    with rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}):
        drawn = Figure(size, layout="constrained")
        panels = list(drawn.subplots(rows, columns, squeeze=False).flat)
        yield panels
        for axis in (axis for axes in panels for axis in (axes.xaxis, axes.yaxis) if axis.get_scale() == "log"):
            low, high = axis.get_view_interval()  # matplotlib's own labels for these are formulas
            axis.set_major_formatter("{x:,.10g}")
            axis.set_minor_formatter("{x:,.10g}" if high < 10 * low and axis.axis_name == "y" else "")
        path.parent.mkdir(parents=True, exist_ok=True)
        with whole_file(path) as part:
            drawn.savefig(part, dpi=110)


def plot_decay(curves: Mapping[str, Tensor], trained_length: int, path: Path) -> None:
    """Draw each curve faintly, and on top of it its mean over short stretches, since it swings too fast to read."""
    with figure(path) as (axes,):
        for name, curve in curves.items():
            width = max(1, len(curve) // 64)
            means = F.avg_pool1d(curve[None], width)[0]
            (line,) = axes.plot([(i + 0.5) * width for i in range(len(means))], means, label=name, zorder=3)
            axes.plot(curve, color=line.get_color(), alpha=0.12, linewidth=0.4)
        axes.axvline(trained_length, color="grey", linestyle=":", label="trained length")
        axes.set(xlabel="distance in tokens", ylabel="all-ones query · all-ones key")
        axes.legend(ncols=2)


def plot_perplexity(reports: Sequence[PerplexityReport], path: Path) -> None:
    with figure(path) as (axes,):
        lines = []
        for report in reports:
            middles = [(row["begin"] + row["end"]) / 2 for row in report["curve"]]
            lines += axes.semilogy(middles, [row["perplexity"] for row in report["curve"]], marker=".")
            if (stated := report["context_length"]) and stated < report["curve"][-1]["end"]:
                axes.axvline(stated, color=lines[-1].get_color(), linestyle=":")
        axes.set(xlabel="position in tokens (dotted: a model's stated length)", ylabel="perplexity", xlim=0)
        axes.legend(lines, [report["name"] for report in reports])


def plot_retrieval(reports: Sequence[RetrievalReport], path: Path) -> None:
    """Draw a heat map for each report. Its last row covers all depths, and also the tasks that have no depth."""
    columns = max(len(report["lengths"]) for report in reports)
    with figure(path, 1, len(reports), (max(0.8 * columns + 1, 4) * len(reports) + 1, 4)) as panels:
        for axes, report in zip(panels, reports):
            lengths = [row["length"] for row in report["lengths"]]
            depths = [*dict.fromkeys(row["depth"] for row in report["grid"]), None]
            cells = {(row["length"], row.get("depth")): row for row in report["grid"] + report["lengths"]}
            rows = [[cells[length, depth] for length in lengths] for depth in depths]
            scores = [[math.nan if cell["score"] is None else cell["score"] for cell in row] for row in rows]
            image = axes.imshow(scores, cmap="viridis", vmin=0, vmax=100, aspect="auto")
            for y, row in enumerate(rows):
                for x, cell in enumerate(row):
                    label = "not\nread" if cell["score"] is None else f"{cell['score']:.0f}\nn={cell['samples']}"
                    color = "white" if scores[y][x] < 55 else "black"
                    axes.text(x, y, label, ha="center", va="center", size=8, color=color)
            axes.axhline(len(depths) - 1.5, color="white", linewidth=4)
            axes.set_xticks(range(len(lengths)), [f"{length:,}" for length in lengths])
            axes.set_yticks(range(len(depths)), ["all" if depth is None else f"{depth:.0%}" for depth in depths])
            axes.set(title=report["name"], xlabel="length in tokens", ylabel="depth of the needle")
        axes.figure.colorbar(image, ax=panels, label="score")


def plot_recall(lines: Sequence[tuple[str, Recall]], path: Path) -> None:
    """Draw a panel for each kind of question, with a line for each of the named results."""
    kinds = list(dict.fromkeys(kind for _, row in lines for kind in row["kinds"]))
    columns = min(len(kinds), 4) or 1
    rows = math.ceil(len(kinds) / columns) or 1
    with figure(path, rows, columns, (9, 1.5 + 2 * rows)) as panels:
        for axes, kind in zip(panels, kinds):
            for number, (_, row) in enumerate(lines):
                parts = (
                    [part for part in row["kinds"][kind]["depths"] if part["samples"]] if kind in row["kinds"] else []
                )
                middles = [50 * (part["begin"] + part["end"]) for part in parts]
                axes.plot(middles, [part["score"] or 0 for part in parts], marker="o", color=f"C{number}")
                low, high = ([part["interval"][end] for part in parts if part["interval"]] for end in (0, 1))
                axes.fill_between(middles, low, high, color=f"C{number}", alpha=0.1, linewidth=0)
            axes.set(title=kind, xlim=(0, 100), ylim=(-2, 102))
        for axes in panels[len(kinds) :]:
            axes.set_axis_off()
        first = panels[0]
        first.figure.supylabel("score, %, by depth in the text, %", fontsize="medium")
        first.figure.legend(first.lines, [name for name, _ in lines], loc=_BELOW, ncols=2, fontsize="small")


def plot_longbench(reports: Sequence[LongBenchReport], path: Path) -> None:
    runs = [(f"{report['name']}, {way}", rows) for report in reports for way, rows in report["strategies"].items()]
    tasks = list(dict.fromkeys(task for _, rows in runs for task in rows))
    with figure(path, size=(8, 1.5 + 0.2 * len(runs) + 0.18 * len(tasks) * (len(runs) + 1))) as (axes,):
        bars = []
        for number, (_, rows) in enumerate(runs):
            scores = [rows[task]["score"] if task in rows else None for task in tasks]
            places = [index + (number - (len(runs) - 1) / 2) / (len(runs) + 1) for index in range(len(tasks))]
            bars.append(axes.barh(places, [score or 0 for score in scores], 1 / (len(runs) + 1)))
            axes.bar_label(bars[-1], ["no score" if s is None else f"{s:.1f}" for s in scores], size=8, padding=2)
        axes.set_yticks(range(len(tasks)), tasks)
        axes.set(xlabel="score", xlim=(0, 100), ylim=(len(tasks) - 0.5, -0.5))
        axes.figure.legend([bar[0] for bar in bars], [name for name, _ in runs], loc=_BELOW, ncols=2, fontsize="small")


def plot_qa(reports: Sequence[QaReport], path: Path) -> None:
    """Draw each gain of a tuned model over a baseline, with its interval."""
    gains = [(f"{report['name']} over {name}", gain) for report in reports for name, gain in report["gains"].items()]
    with figure(path, size=(8, 1 + 0.5 * len(gains))) as (axes,):
        for place, (_, gain) in enumerate(gains):
            axes.plot(math.nan if gain["mean"] is None else gain["mean"], place, "o", color="C0")
            axes.plot(gain["interval"] or [math.nan] * 2, [place] * 2, color="C0")
        axes.axvline(0, color="grey", linestyle=":")
        axes.set_yticks(range(len(gains)), [name for name, _ in gains])
        axes.set(xlabel="gain in points, with its 95% interval", ylim=(len(gains) - 0.5, -0.5))
