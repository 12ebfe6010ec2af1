"""`hf-longctx convert` and `export`."""

from pathlib import Path
from typing import Annotated

import typer

from hf_longctx.checkpoints.exporting.rewrite import Rewritten, rewrite
from hf_longctx.cli.common import DtypeOption, JsonFlag, ModelArgument, TokenizerOption, report

OutputArgument = Annotated[Path, typer.Argument(help="A new or empty folder.", show_default=False)]


def convert(
    model: ModelArgument,
    output: OutputArgument,
    tokenizer: TokenizerOption = None,
    dtype: DtypeOption = "auto",
    as_json: JsonFlag = False,
) -> None:
    """Save a checkpoint as an hf_longctx model, with the same logits."""
    report(lambda: rewrite(model, output, tokenizer=tokenizer, dtype=dtype), show_saved, as_json)


def export(
    model: ModelArgument,
    output: OutputArgument,
    tokenizer: TokenizerOption = None,
    dtype: DtypeOption = "auto",
    as_json: JsonFlag = False,
) -> None:
    """Save a model as a plain transformers one, which loads without this package."""
    report(lambda: rewrite(model, output, tokenizer=tokenizer, dtype=dtype, stock=True), show_saved, as_json)


def show_saved(result: Rewritten) -> None:
    reach = f" that reads {result['max_length']:,} tokens" if result["max_length"] else ""
    print(f"Saved a {result['model_type']} model{reach} in {result['output_dir']}")
