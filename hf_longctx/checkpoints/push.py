"""Publishes a saved folder, as it is or exported."""

import tempfile
from pathlib import Path
from typing import Any

from hf_longctx.checkpoints.rewrite import rewrite
from hf_longctx.hub.contents import check_repo_id, contents_of, size_of
from hf_longctx.hub.upload import Repository
from hf_longctx.messages import InputError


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
) -> dict[str, Any]:
    """A dry run needs no token, and does not contact the repository."""
    check_repo_id(repo_id)
    if not folder.is_dir():
        raise InputError(f"There is no folder {folder}.")
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch) if stock else folder
        if stock:
            rewrite(str(folder), source, stock=True)
        files = {name: size_of(content) for name, content in contents_of(source, repo_id, base).items()}
        left_out = sorted({path.name for path in source.iterdir()} - {name.partition("/")[0] for name in files})
        report = {"repo_id": repo_id, "dry_run": dry_run, "private": private, "files": files, "left_out": left_out}
        if dry_run:
            return report | {"commit": None}
        repository = Repository(repo_id, private=private or None, revision=revision)
        commit = repository.upload(source, base, commit_message=message)
        return report | {"repo_id": repository.name, "commit": commit.commit_url}
