"""Writes an output whole or not at all, and keeps other runs away from it."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

import filelock

from hf_longctx.messages import InputError


def check_unused(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is already in use. Choose another output folder; nothing was changed.")
    parent = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise InputError(f"Cannot write {folder}: {parent} is not a writable folder.")


@contextlib.contextmanager
def locked(output: Path) -> Iterator[None]:
    """Keep other runs away from a file or folder. The lock lies beside it, where every run will look for it."""
    place = output.resolve()
    lock = filelock.FileLock(place.with_name(f".{place.name}.lock"))
    try:
        held = lock.acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"Another run is writing to {output}. Wait for it, or choose another output.") from None
    with held:
        yield


@contextlib.contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which replaces `path` if the block succeeds. It has the same suffix."""
    part = path.with_name(f".{path.stem}.{os.getpid()}.part{path.suffix}")
    try:
        yield part
        part.replace(path)
    finally:
        part.unlink(missing_ok=True)


def write_json(path: Path, value: object) -> None:
    with whole_file(path) as part:
        part.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
