"""`hf-longctx train`."""

import dataclasses
import math
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hf_longctx.cli.common import JsonFlag, print_table, report
from hf_longctx.cli.evaluation.run import show
from hf_longctx.cli.plan import short
from hf_longctx.training.recipe.fields import Recipe
from hf_longctx.training.recipe.stage import StageReport

if TYPE_CHECKING:
    from hf_longctx.training.recipe.forecast import Forecast

CONTEXT = {"allow_extra_args": True, "ignore_unknown_options": True}
EPILOG = "\n".join(
    ["\b", "Settings, as recipe keys or as flags:"]
    + [f"  --{field.name:<17} {field.metadata['help']}" for field in dataclasses.fields(Recipe)]
    + ["  --chunk_size, --carry_state, --sequence_parallel_size, --offload_checkpoints: see docs/guides/scale.md."]
    + [f"  --{'output_dir':<17} A new or empty folder for the model.", "  and all of transformers' TrainingArguments."]
)


def train(
    context: typer.Context,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only tell the tokens, steps, memory and time.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Extend and fine-tune a model, or train a new one.

    \b
    hf-longctx train [RECIPE.yaml] [--setting value ...]
    """
    from hf_longctx.training.recipe import job
    from hf_longctx.training.recipe.settings import read_settings

    flags = list(context.args)
    path = Path(flags.pop(0)) if flags and not flags[0].startswith("-") else None
    if dry_run:
        report(lambda: job.dry_run(read_settings(path, flags)), _show_forecast, as_json)
    else:
        report(lambda: job.run_recipe(read_settings(path, flags)), _show, as_json)


def _show_forecast(result: dict[str, list["Forecast"]]) -> None:
    rows = []
    for stage in result["stages"]:
        counts = [stage["max_length"], stage["tokens"], stage["rows"], stage["steps"]]
        sizes = [short(size, "B") for size in (stage["memory_bytes"], stage["device_bytes"]) if size]
        time = "–" if stage["seconds"] is None else str(timedelta(seconds=math.ceil(stage["seconds"])))
        rows.append([stage["objective"], *(f"{n:,}" if n else "–" for n in counts), " of ".join(sizes) or "–", time])
    print_table("Forecast", ["stage", "context", "tokens", "rows", "steps", "memory", "time"], rows)
    print("Nothing was trained or saved. The time leaves out loading, saving and measuring.")


def _show(result: StageReport) -> None:
    for earlier in result["earlier_stages"]:
        _show(earlier)
    if steps := [line for line in result["log"] if "rewards/margins" in line]:
        rows = [[str(line["step"]), f"{line['loss']:.4f}", f"{line['rewards/margins']:.4f}"] for line in steps]
        print_table("DPO", ["step", "loss", "reward margin"], rows if len(rows) < 12 else rows[:1] + rows[-10:])
    if ranges := result["perplexity"]:
        stages = [stage for stage in ("before", "extended", "after") if stage in ranges[0]]
        rows = [
            [f"{row['begin']:,}–{row['end']:,}", f"{row['tokens']:,}", *(f"{row[stage]:,.2f}" for stage in stages)]
            for row in ranges
        ]
        print_table("Held-out perplexity by position", ["positions", "tokens", *stages], rows)
    if verdict := result.get("verdict"):
        show(verdict)
    print(f"Saved the model and its tokenizer in {result['output_dir']}")
