"""Writes an output whole or not at all, and keeps other runs away from it.

An output is first written under a hidden name, a part, and gets its own name by a rename. A run that is killed leaves
at most a part and a lock file, and the next run for that output removes both.
"""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock

from hf_longctx.messages import InputError

_LEFTOVER = re.compile(r"\..+\.(lock|part(\.\w+)?)")
_OPENS_A_MODEL = ("config.json", "adapter_config.json")


def check_unused(folder: Path) -> None:
    """Refuse a folder that holds anything but locks and parts, or that cannot be written."""
    if folder.exists():
        is_empty = folder.is_dir() and all(_LEFTOVER.fullmatch(path.name) for path in folder.iterdir())
        if not is_empty:
            raise InputError(f"{folder} is already in use. Choose another output folder; nothing was changed.")
    _check_writable(folder, inside=folder)


@contextlib.contextmanager
def locked(output: Path) -> Iterator[None]:
    """Keep other runs away from a file or folder, which need not exist. A second lock is refused, even in one process.

    The lock lies beside the output, where every run will look for it.
    """
    place = output.resolve()
    # A mounted volume has another parent in each container, and often one that cannot be written.
    stands_alone = place.is_dir() and (place.is_mount() or not os.access(place.parent, os.W_OK))
    home = place if stands_alone else place.parent
    _check_writable(output, inside=home)
    path = home / f".{place.name}.lock"
    with _made_if_used(home):
        try:
            held = filelock.FileLock(path).acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(f"Another run is writing to {output}. Wait for it, or choose another output.") from None
        with held:
            try:
                _remove_parts(place, home)
                yield
            finally:
                # While it is held, since filelock turns down a file that has lost its name. Windows removes it itself.
                with contextlib.suppress(OSError):
                    path.unlink()


@contextlib.contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which replaces `path` if the block succeeds. It has the same suffix."""
    if path.is_char_device() or path.is_fifo():  # such as /dev/null, which a rename would destroy
        yield path
        return
    place = path.resolve()
    part = place.with_name(f".{place.stem}.{os.getpid()}.part{place.suffix}")
    try:
        yield part
        _flush(part)
        part.replace(place)
    finally:
        part.unlink(missing_ok=True)


@contextlib.contextmanager
def whole_folder(folder: Path) -> Iterator[Path]:
    """Yield an empty folder of the same name, whose contents go to `folder` if the block succeeds.

    A new folder appears in one rename. One that exists keeps its other files, and gets the config last, so that no
    model opens there before all of it has arrived. The caller holds the lock of `folder`, or of a folder above it.
    """
    place = folder.resolve()
    part = (place if place.is_dir() else place.parent) / f".{place.name}.part"
    staged = part / place.name  # a model's card takes its title from the folder's name
    shutil.rmtree(part, ignore_errors=True)
    staged.mkdir(parents=True)
    try:
        yield staged
        for path in staged.rglob("*"):
            if path.is_file():
                _flush(path)
        _move(staged, place)
    finally:
        shutil.rmtree(part, ignore_errors=True)


@contextlib.contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Lock `folder`, refuse it if it is in use, and write it as `whole_folder` does. Put all the work in the block."""
    with locked(folder):
        check_unused(folder)
        with whole_folder(folder) as staged:
            yield staged


def write_bytes(path: Path, content: bytes) -> None:
    with whole_file(path) as part:
        part.write_bytes(content)


def write_json(path: Path, value: object) -> None:
    write_bytes(path, f"{json.dumps(value, indent=2)}\n".encode())


def _remove_parts(output: Path, folder: Path) -> None:
    """Remove what `whole_file` left of this output in runs that were killed."""
    name = re.compile(rf"\.{re.escape(output.stem)}\.\d+\.part{re.escape(output.suffix)}")
    for path in folder.iterdir():
        if name.fullmatch(path.name):
            path.unlink()


def _move(source: Path, target: Path) -> None:
    """Rename `source`, or move its contents if both are folders."""
    if source.is_dir() and target.is_dir():
        for path in sorted(source.iterdir(), key=lambda path: path.name in _OPENS_A_MODEL):
            _move(path, target / path.name)
    else:
        source.replace(target)


def _flush(path: Path) -> None:
    """Wait until the file is on the disk. After a power cut, its new name could otherwise hold nothing."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _check_writable(output: Path, inside: Path) -> None:
    nearest = next(path for path in (inside, *inside.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"Cannot write {output}: {nearest} is not a writable folder.")


@contextlib.contextmanager
def _made_if_used(folder: Path) -> Iterator[None]:
    """Make a folder with its parents, and afterwards remove those of them that are new and still empty."""
    new = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            for path in new:
                path.rmdir()
