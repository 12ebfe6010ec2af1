"""Publishes a saved folder, as it is or exported."""

import tempfile
from pathlib import Path
from typing import TypedDict

from hf_longctx.checkpoints.exporting.rewrite import rewrite
from hf_longctx.hub.contents import check_repo_id, contents_of
from hf_longctx.hub.upload import Repository
from hf_longctx.messages import InputError


class Pushed(TypedDict):
    repo_id: str
    dry_run: bool
    private: bool
    files: dict[str, int]  # the size of each, in bytes
    left_out: list[str]
    commit: str | None  # its address


def push_folder(
    folder: Path,
    repo_id: str,
    *,
    stock: bool = False,
    base: str | None = None,
    private: bool = False,
    revision: str | None = None,
    message: str | None = None,
    dry_run: bool = False,
) -> Pushed:
    """Upload a folder, or with `stock` its export. A dry run needs no token and no connection."""
    check_repo_id(repo_id)
    if not folder.is_dir():
        raise InputError(f"There is no folder {folder}.")
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch) if stock else folder
        if stock:
            rewrite(str(folder), source, stock=True)
        contents = contents_of(source, repo_id, base)
        sizes = {name: len(file) if isinstance(file, bytes) else file.stat().st_size for name, file in contents.items()}
        left_out = sorted({path.name for path in source.iterdir()} - {name.partition("/")[0] for name in sizes})
        commit = None
        if not dry_run:
            repository = Repository(repo_id, private=private or None, revision=revision)
            repo_id, commit = repository.name, repository.upload(source, base, commit_message=message).commit_url
    return Pushed(repo_id=repo_id, dry_run=dry_run, private=private, files=sizes, left_out=left_out, commit=commit)
