"""Lists the files of a `repo:` source. Git alone decides which are ignored, since those often hold secrets."""

import os
import subprocess
import tempfile
from pathlib import Path

from hf_longctx.messages import InputError, say_once


def repository_files(folder: Path) -> list[Path]:
    """List the files that git does not ignore, with those of submodules. None is hidden or a link."""
    files = []
    for name in _names(folder):
        path = folder / name
        if path.is_symlink() or any(part.startswith(".") for part in name.parts):
            continue
        if path.is_file():
            files.append(path)
        elif (path / ".git").exists():  # git lists a submodule, or any repository inside this one, as one name
            files += repository_files(path)
        elif path.is_dir():
            say_once(f"The submodule {path} is not checked out. To read it, run: git submodule update --init")
    return sorted(files)


def _names(folder: Path) -> set[Path]:
    """The paths in a folder that are not ignored, relative to it."""
    place = folder.resolve()
    if any((parent / ".git").exists() for parent in (place, *place.parents)):
        return _listed(folder)
    everything = {path.relative_to(folder) for path in folder.rglob("*")}
    if not any(name.name in (".git", ".gitignore") for name in everything):
        return {name for name in everything if not (folder / name).is_dir()}
    with tempfile.TemporaryDirectory() as empty:  # as for an unpacked archive: git needs some repository to work from
        _git(folder, "init", "--bare", empty)
        return _listed(folder, f"--git-dir={empty}", f"--work-tree={place}")


def _listed(folder: Path, *options: str) -> set[Path]:
    listing = _git(folder, *options, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    return {Path(name) for name in listing.split("\0") if name}


def _git(folder: Path, *arguments: str) -> str:
    command = ["git", "-c", "core.fsmonitor=false", "-C", str(folder), *arguments]
    try:
        return os.fsdecode(subprocess.run(command, capture_output=True, check=True).stdout)
    except OSError:
        cause = "Install git."
    except subprocess.CalledProcessError as error:
        cause = "It says: " + " ".join(os.fsdecode(error.stderr).split())
    raise InputError(f"repo:{folder} is not read, since git cannot say which of its files are ignored. {cause}")
