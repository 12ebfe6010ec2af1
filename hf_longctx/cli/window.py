"""`hf-longctx window`."""

from typing import Annotated

import typer

from hf_longctx.checkpoints.load import from_checkpoint, read_config
from hf_longctx.checkpoints.output import save
from hf_longctx.cli import common
from hf_longctx.cli.convert import OutputArgument
from hf_longctx.cli.evaluation import run as eval_run
from hf_longctx.hub.names import public_name
from hf_longctx.inference.reader import tokenizer_for
from hf_longctx.models.windows import set_windows
from hf_longctx.outputs.whole import new_folder
from hf_longctx.training.windowing.choose import KEEP, SAMPLES, WindowReport, plan_windows, window_layers


class Windowed(WindowReport):
    output_dir: str


def window(
    model: common.ModelArgument,
    output: OutputArgument,
    data: Annotated[list[str], typer.Option(help="Text to measure on. May repeat.", show_default=False)],
    keep: Annotated[float, typer.Option(help="The share of the attention layers that keep full attention.")] = KEEP,
    window: Annotated[int | None, common.length_option("Default: a sixteenth of the context length.")] = None,
    sinks: Annotated[int | None, typer.Option(help="A document's first tokens that stay visible. Default: 10.")] = None,
    original_rope: Annotated[bool, typer.Option(help="Give the windows the RoPE that was last trained.")] = True,
    length: Annotated[int | None, common.length_option("Of the rows that are measured. Default: four windows.")] = None,
    samples: Annotated[int, typer.Option(help="How many rows are measured.")] = SAMPLES,
    seed: int = 0,
    column: common.ColumnOption = None,
    skip: common.SkipFlag = False,
    device: common.DeviceOption = None,
    tokenizer: common.TokenizerOption = None,
    dtype: common.DtypeOption = "auto",
    as_json: common.JsonFlag = False,
) -> None:
    """Keep full attention only in the layers that need it, and give the others a window."""
    from hf_longctx.training.engine.history import record_run  # no other command should wait for Trainer's imports

    def choose_and_save() -> Windowed:
        with new_folder(output) as folder:
            plan = plan_windows(read_config(model)[1], keep, window, sinks, original_rope, length, samples)
            place, vocabulary = common.pick_device(device), tokenizer_for(tokenizer or model)
            documents = eval_run.documents(data, vocabulary, skip, column)
            measured_in = common.dtype_for(dtype, place)
            loaded = from_checkpoint(model, dtype=measured_in, device_map=place)
            options = {"window": window, "sinks": sinks, "length": length}
            report = window_layers(
                loaded, vocabulary, documents, keep, original_rope=original_rope, samples=samples, seed=seed, **options
            )
            if measured_in != dtype:
                layers = loaded.config.window_layers or []
                del loaded
                loaded = from_checkpoint(model, dtype=dtype)
                set_windows(loaded.config, layers, plan.fields)
            names = [public_name(name) for name in data]
            record_run(loaded.config, trained=False, data=names, settings={"objective": "window", "keep": keep})
            save(loaded, vocabulary, folder, loaded.config.context_length)
        return {**report, "output_dir": str(output)}

    common.report(choose_and_save, _show, as_json)


def _show(result: Windowed) -> None:
    rows = [
        (str(c["layer"]), f"{c['cost']:+.3f}", str(c["round"]), "full" if c["layer"] in result["full_layers"] else "")
        for c in result["costs"]
    ]
    common.print_table("What a window costs", ["Layer", "Rise in loss", "In round", "Attention"], rows)
    print(f"The other layers see the last {result['window']:,} tokens and the first {result['sinks']}.")
    print(f"The loss of far answers went from {result['loss_before']:.3f} to {result['loss_after']:.3f} a token.")
    print(f"Saved a model whose cache is {result['cache_share']:.0%} of what it was in {result['output_dir']}")
