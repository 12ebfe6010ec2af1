"""Figures as image files. matplotlib is an extra."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from hf_longctx.messages import InputError, unknown

_FORMATS = (".png", ".svg", ".pdf")


@contextlib.contextmanager
def figure(path: Path, rows: int = 1, columns: int = 1, size: tuple[float, float] = (7, 4)) -> Iterator[list[Any]]:
    """Yields the axes, and saves the figure afterwards. Labels are plain text, whatever they hold."""
    if path.suffix.lower() not in _FORMATS:
        raise unknown("image format", path.suffix, _FORMATS)
    try:
        from matplotlib import rc_context
        from matplotlib.figure import Figure
    except ModuleNotFoundError as error:
        raise InputError('Plots need matplotlib. Install the plot extra: pip install ".[plot]"') from error
    with rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}):
        drawn = Figure(size, layout="constrained")
        yield list(drawn.subplots(rows, columns, squeeze=False).flat)
        path.parent.mkdir(parents=True, exist_ok=True)
        drawn.savefig(path, dpi=110)


def plot_decay(curves: Mapping[str, Tensor], trained_length: int, path: Path) -> None:
    """A curve swings too fast to read, so its mean over short stretches is drawn on top of it."""
    with figure(path) as (axes,):
        for name, curve in curves.items():
            width = max(1, len(curve) // 64)
            means = F.avg_pool1d(curve[None], width)[0]
            (line,) = axes.plot([(i + 0.5) * width for i in range(len(means))], means, label=name, zorder=3)
            axes.plot(curve, color=line.get_color(), alpha=0.12, linewidth=0.4)
        axes.axvline(trained_length, color="grey", linestyle=":", label="trained length")
        axes.set(xlabel="distance in tokens", ylabel="all-ones query · all-ones key")
        axes.legend(ncols=2)
