"""`hf-longctx eval`."""

from pathlib import Path
from typing import Annotated

import typer

from hf_longctx.checkpoints.load import read_config
from hf_longctx.cli.common import ModelArgument
from hf_longctx.evaluation.decay import rope_decay
from hf_longctx.evaluation.plots import plot_decay
from hf_longctx.messages import InputError
from hf_longctx.models.extension import make_plan

app = typer.Typer(no_args_is_help=True, help="See how far a model reads.")


@app.command()
def decay(
    model: ModelArgument,
    max_length: Annotated[int, typer.Option(help="The context length to reach.", show_default=False)],
    method: Annotated[list[str] | None, typer.Option(help="Repeat for each. Default: abf, linear and yarn.")] = None,
    output: Annotated[Path, typer.Option(help="A new .png, .svg or .pdf file.")] = Path("decay.png"),
) -> None:
    """Plot how RoPE makes a score fall with distance, under each method. Needs only the model's config."""
    if output.exists():
        raise InputError(f"{output} exists already. Choose another file; nothing was changed.")
    config = read_config(model)[1]
    curves = rope_decay(config, max_length, method or ["abf", "linear", "yarn"])
    plot_decay(curves, make_plan(config, max_length).length, output)
    print(f"Saved {output}")
