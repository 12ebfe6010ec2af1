"""`hf-longctx train`."""

import math
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hf_longctx.cli.common import JsonFlag, print_table, report, short
from hf_longctx.cli.evaluation.run import NOT_PASSED, show

if TYPE_CHECKING:
    from hf_longctx.training.recipe.forecast import Forecast
    from hf_longctx.training.stages.base.plan import StageReport

CONTEXT = {"allow_extra_args": True, "ignore_unknown_options": True}
EPILOG = (
    "Each setting is a key of a recipe, and a flag. A flag for a list or a mapping may repeat. A recipe also takes "
    "transformers' TrainingArguments, and save_minutes, chunk_size, carry_state, sequence_parallel_size and "
    "offload_checkpoints. The exit status is 3 if the verdict has failed, or if a dry run's stage will not fit."
)


def train(
    context: typer.Context,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only tell the tokens, steps, memory and time.")] = False,
    as_json: JsonFlag = False,
    show_help: Annotated[bool, typer.Option("--help", help="Show this message and exit.")] = False,
) -> None:
    """Extend and fine-tune a model, or train a new one.

    \b
    hf-longctx train [RECIPE.yaml] [--setting value ...]
    """
    # These import datasets and peft, which no other command should wait for. So does the list of settings.
    from hf_longctx.training.recipe import job
    from hf_longctx.training.recipe.settings import read_settings
    from hf_longctx.training.recipe.verdict import has_failed

    if show_help:
        print(context.get_help(), *_settings_help(), sep="\n")
        return
    flags = list(context.args)
    path = Path(flags.pop(0)) if flags and not flags[0].startswith("-") else None
    if dry_run:
        found = report(lambda: job.dry_run(read_settings(path, flags)), _show_forecast, as_json)
        if found and any(stage["memory_bytes"] > (stage["device_bytes"] or math.inf) for stage in found["stages"]):
            raise typer.Exit(NOT_PASSED)
        return

    result = report(lambda: job.run_recipe(read_settings(path, flags)), _show, as_json)
    if result is not None and has_failed(result):
        raise typer.Exit(NOT_PASSED)


def _settings_help() -> list[str]:
    """List the settings, grouped by the kinds of stage that take them."""
    from hf_longctx.training.recipe.settings import own_settings
    from hf_longctx.training.stages import STAGES

    groups: dict[str, list[str]] = {}
    for name, field in own_settings().items():
        kinds = [objective for objective, kind in STAGES.items() if name in kind.model_fields]
        title = f"Settings for the objective {', '.join(kinds)}" if kinds else "Settings of the whole run"
        groups.setdefault(title, []).append(f"  --{name:<17} {field.description or ''}")
    return [line for title, lines in groups.items() for line in (f"\n{title}:", *lines)]


def _show_forecast(result: dict[str, list["Forecast"]]) -> None:
    rows = []
    for stage in result["stages"]:
        counts = [stage["max_length"], stage["tokens"], stage["rows"], stage["steps"]]
        sizes = [short(size, "B") for size in (stage["memory_bytes"], stage["device_bytes"]) if size]
        time = "–" if stage["seconds"] is None else _duration(stage["seconds"])
        rows.append(
            [stage["objective"], *("–" if n is None else f"{n:,}" for n in counts), " of ".join(sizes) or "–", time]
        )
    print_table("Forecast", ["stage", "context", "tokens", "rows", "steps", "memory", "time"], rows)
    if len(seconds := [stage["seconds"] for stage in result["stages"] if stage["seconds"]]) > 1:
        print(f"The stages take {_duration(sum(seconds))} in all.")
    print("Nothing was trained or saved. The time leaves out loading, saving and measuring.")


def _show(result: "StageReport") -> None:
    stages = [*result["earlier_stages"], result]
    for stage in stages:
        _show_stage(stage)
    if verdict := result.get("verdict"):
        show(verdict)
    seconds = sum(stage["training"].get("train_runtime", 0) for stage in stages)
    print(f"Training took {_duration(seconds)} in all.")
    print(f"Saved the model and its tokenizer in {result['output_dir']}")


def _show_stage(result: "StageReport") -> None:
    if steps := [line for line in result["log"] if "loss" in line and "rewards/margins" in line]:
        rows = [[str(line["step"]), f"{line['loss']:.4f}", f"{line['rewards/margins']:.4f}"] for line in steps]
        print_table("DPO", ["step", "loss", "reward margin"], rows if len(rows) < 12 else rows[:1] + rows[-10:])
    if ranges := result["perplexity"]:
        stages = [stage for stage in ("before", "extended", "after") if stage in ranges[0]]
        rows = [
            [f"{row['begin']:,}–{row['end']:,}", f"{row['tokens']:,}", *(f"{row[stage]:,.2f}" for stage in stages)]
            for row in ranges
        ]
        print_table("Held-out perplexity by position", ["positions", "tokens", *stages], rows)


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=math.ceil(seconds)))
