"""`hf-longctx convert` and `export`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from hf_longctx.checkpoints.exporting.gguf import Converted, Outtype, export_gguf
from hf_longctx.checkpoints.exporting.rewrite import Rewritten, rewrite
from hf_longctx.checkpoints.exporting.servers import Server
from hf_longctx.cli.common import DtypeOption, JsonFlag, ModelArgument, TokenizerOption, report
from hf_longctx.messages import InputError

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
    output: Annotated[Path, typer.Argument(help="A new or empty folder, or a new .gguf file.", show_default=False)],
    server: Annotated[
        Server | None, typer.Option("--for", case_sensitive=False, help="Refuse a model that this server misreads.")
    ] = None,
    converter: Annotated[
        Path | None, typer.Option(help="For GGUF: llama.cpp's folder, or its converter. Default: the one on the PATH.")
    ] = None,
    outtype: Annotated[Outtype, typer.Option(help="For GGUF: the weights' type. auto takes 16 bits.")] = "auto",
    tokenizer: TokenizerOption = None,
    dtype: DtypeOption = "auto",
    as_json: JsonFlag = False,
) -> None:
    """Save a model as a plain transformers one, which loads without this package, or as a GGUF file."""
    if output.suffix.lower() == ".gguf":
        if server not in (None, "llama.cpp"):
            raise InputError(f"A GGUF file is for llama.cpp and Ollama. For {server}, export to a folder.")
        convert_it = partial(export_gguf, model, output, converter, outtype=outtype, tokenizer=tokenizer, dtype=dtype)
        report(convert_it, _show_converted, as_json)
    elif converter or outtype != "auto":
        raise InputError("--converter and --outtype need an output whose name ends in .gguf.")
    else:
        save = partial(rewrite, model, output, tokenizer=tokenizer, dtype=dtype, stock=True, server=server)
        report(save, show_saved, as_json)


def show_saved(result: Rewritten) -> None:
    reach = f" that reads {result['max_length']:,} tokens" if result["max_length"] else ""
    print(f"Saved a {result['model_type']} model{reach} in {result['output_dir']}")
    for server, reading in result["servers"].items():
        print(f"  {server} {reading}.")
    if result["servers"]:
        print("Check your own server with: hf-longctx eval served MODEL --server URL")


def _show_converted(result: Converted) -> None:
    show_saved(result)
    print(f"For Ollama: ollama create NAME -f {result['modelfile']}")
