"""The `hf-longctx` command. Each subcommand is a small function that calls the package and prints the result."""

import contextlib
import datetime
import logging
import math
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import datasets
import transformers
import typer
from typer.core import TyperCommand

from hf_longctx.cli import common, convert, data, doctor, extend, generate, plan, push, train, window
from hf_longctx.cli.evaluation import commands as evaluate
from hf_longctx.compat import is_disk_fault
from hf_longctx.messages import SECONDS_BETWEEN_LINES, InputError, check_sizes, draws_bars, logger


class _Command(TyperCommand):
    """Reads lengths, and refuses a flag whose value would be lost and a number that is too large."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(args=list(args))
        rest = super().parse_args(ctx, args)
        for option, times in Counter(given).items():
            is_switch = getattr(option, "is_flag", False) and not option.secondary_opts
            if times > 1 and not option.multiple and not is_switch:
                flag = " or ".join(option.opts + option.secondary_opts)
                raise InputError(f"{flag} is given {times} times, and only one could count. Give it once.")
        for name, value in ctx.params.items():
            if isinstance(value, float) and not math.isfinite(value):
                raise InputError(f"{name} must be a finite number, not {value}.")
        common.read_lengths(ctx.params)
        check_sizes(ctx.params)
        return rest


def _with(group: typer.Typer, *commands: Callable[..., None]) -> typer.Typer:
    for command in commands:
        group.command(cls=_Command)(command)
    return group


app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command(context_settings=train.CONTEXT, epilog=train.EPILOG)(train.train)
_with(app, extend.extend, window.window, convert.convert, convert.export, generate.generate, generate.chat)
_with(app, plan.plan, push.push, doctor.doctor)
_data = typer.Typer(name="data", no_args_is_help=True, help="Look at training data, or make long samples.")
app.add_typer(_with(_data, data.inspect, data.synthesize))
_eval = typer.Typer(name="eval", no_args_is_help=True, help="See how far a model reads.")
app.add_typer(_with(_eval, *evaluate.COMMANDS))


@app.callback(context_settings={"token_normalize_func": lambda flag: flag.replace("_", "-")})
def _about() -> None:
    """Long context for Hugging Face transformers."""


@contextlib.contextmanager
def _logging_to_stderr() -> Iterator[None]:
    """Show the package's notices, and keep the bars of other libraries out of a log."""
    with contextlib.ExitStack() as undo:
        handler = logging.StreamHandler()
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        undo.callback(logger.removeHandler, handler)
        for library in (transformers.logging, datasets):
            if library.is_progress_bar_enabled() and not draws_bars():
                library.disable_progress_bar()
                undo.callback(library.enable_progress_bar)
        yield


@contextlib.contextmanager
def _timed() -> Iterator[None]:
    """Say how long a command took, unless it was quick or failed."""
    start = time.monotonic()
    try:
        yield
    except SystemExit as stop:  # every command ends so
        seconds = round(time.monotonic() - start)
        if not stop.code and seconds >= SECONDS_BETWEEN_LINES:
            logger.info(f"Finished in {datetime.timedelta(seconds=seconds)}.")
        raise


def main(arguments: list[str] | None = None) -> None:
    try:
        with _logging_to_stderr(), _timed():
            app(arguments, prog_name="hf-longctx")
    except Exception as error:
        is_plain = isinstance(error, InputError | OSError)
        if not is_plain and not is_disk_fault(error):
            raise
        message = str(error) if is_plain else f"A file could not be read or written. Is the disk full? {error}"
        print("Error:", *message.split(), file=sys.stderr)
        sys.exit(1)
