"""The `hf-longctx` command. Each subcommand is a small file with no logic of its own."""

import logging
import sys

import typer

from hf_longctx.cli import convert, data, doctor, evaluate, extend, generate, plan, push, train
from hf_longctx.messages import InputError, logger

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command(context_settings=train.CONTEXT, epilog=train.EPILOG)(train.train)
for _command in (
    extend.extend,
    convert.convert,
    convert.export,
    plan.plan,
    push.push,
    doctor.doctor,
):
    app.command()(_command)
app.command(cls=generate.OneQuestion)(generate.generate)
app.add_typer(data.app, name="data")
app.add_typer(evaluate.app, name="eval")


@app.callback(context_settings={"token_normalize_func": lambda flag: flag.replace("_", "-")})
def _about() -> None:
    """Long context for Hugging Face transformers."""


def main(arguments: list[str] | None = None) -> None:
    handler = logging.StreamHandler()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        app(arguments, prog_name="hf-longctx")
    except (InputError, OSError) as error:
        print("Error:", *str(error).split(), file=sys.stderr)
        sys.exit(1)
    finally:
        logger.removeHandler(handler)
