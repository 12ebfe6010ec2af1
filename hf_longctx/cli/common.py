"""How commands print their results: a table, or with `--json` one object and nothing else on stdout."""

import contextlib
import json
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object on stdout.")]
Report = dict[str, Any]


def report(work: Callable[[], Report], show: Callable[[Report], None], as_json: bool) -> Report:
    with contextlib.redirect_stdout(sys.stderr):  # Trainer logs to stdout
        result = work()
    if as_json:
        print(json.dumps(result))
    else:
        show(result)
    return result


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]], numbers: bool = True) -> None:
    table = Table(*header, title=title, box=box.SIMPLE_HEAD)
    for column in table.columns[1:] if numbers else []:
        column.justify = "right"
    for row in rows:
        table.add_row(*row)
    Console(markup=False, highlight=False).print(table)
