"""`hf-longctx push`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from hf_longctx.checkpoints.exporting.push import Pushed, push_folder
from hf_longctx.cli.common import JsonFlag, print_table, report
from hf_longctx.hub.contents import check_verdict


def push(
    folder: Annotated[Path, typer.Argument(help="Of a saved model or adapter.", show_default=False)],
    repo_id: Annotated[str, typer.Argument(help="Such as my-name/my-model.", show_default=False)],
    stock: Annotated[bool, typer.Option("--stock", help="Export it to plain transformers first.")] = False,
    base: Annotated[str | None, typer.Option(help="The Hub id of an adapter's base, if it names a folder.")] = None,
    private: Annotated[bool, typer.Option("--private", help="Create a private repository.")] = False,
    revision: Annotated[str | None, typer.Option(help="A branch, which is created if need be.")] = None,
    message: Annotated[str | None, typer.Option(help="Of the commit.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the files, and upload nothing.")] = False,
    push_failed: Annotated[bool, typer.Option("--push-failed", help="Push even if its verdict failed.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Upload a model to the Hub. The token is that of `hf auth login`, or HF_TOKEN."""
    if not push_failed:
        check_verdict(folder)
    work = partial(push_folder, folder, repo_id, stock=stock, base=base, private=private, revision=revision)
    report(lambda: work(message=message, dry_run=dry_run), _show, as_json)


def _show(result: Pushed) -> None:
    print_table(result["repo_id"], ["file", "bytes"], [[name, f"{size:,}"] for name, size in result["files"].items()])
    if result["left_out"]:
        print(f"Left out: {', '.join(result['left_out'])}")
    print("This was a dry run, and nothing was uploaded." if result["dry_run"] else f"Pushed: {result['commit']}")
