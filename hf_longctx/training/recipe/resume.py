"""Keeps a run's settings in its folder and finds its last whole checkpoint, so that a killed run can go on."""

import contextlib
import functools
import hashlib
import json
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import filelock

from hf_longctx.data.reading.sources import as_source
from hf_longctx.hub.contents import is_whole_safetensors
from hf_longctx.messages import InputError, logger
from hf_longctx.outputs.whole import check_unused, write_json
from hf_longctx.training.engine.arguments import default_bf16
from hf_longctx.training.recipe.fields import Stage

_SETTINGS = "settings.json"
# These leave the trained weights as they are, and a token is also a secret.
_NOT_STORED = re.compile(
    r"resume|output_dir|(save|logging|dataloader)_(?!drop_last).*|disable_tqdm|report_to|run_name|local_rank|.*token"
)


@contextlib.contextmanager
def only_run_in(output: Path) -> Iterator[None]:
    """Keep this machine's other runs out of the folder. The lock lies elsewhere, as the folder may not exist yet."""
    name = hashlib.sha256(bytes(output.resolve())).hexdigest()[:16]
    lock = filelock.FileLock(Path(tempfile.gettempdir(), f"hf_longctx-{name}.lock"))
    try:
        held = lock.acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"Another run is writing to {output}. Wait for it, or choose another folder.") from None
    with held:
        yield


def stored_stages(output: Path) -> list[dict[str, Any]]:
    """Return the settings with which the folder's run began, if it holds one."""
    return json.loads((output / _SETTINGS).read_bytes())["stages"] if (output / _SETTINGS).is_file() else []


def settle_precision(output: Path, stages: list[Stage]) -> list[Stage]:
    """Give `bf16` a value in each stage that leaves it open. A run that began without it goes on without it."""
    stored = stored_stages(output) if stages[0].recipe.resume else []
    settled = []
    for index, stage in enumerate(stages):
        if (bf16 := stage.arguments["bf16"]) is None:
            began_without = index < len(stored) and not stored[index].get("bf16")
            bf16 = not began_without and default_bf16(stage.arguments)
        settled.append(replace(stage, arguments=stage.arguments | {"bf16": bf16}))
    return settled


def check_folder(output: Path, stages: list[Stage]) -> None:
    """Refuse a folder that is in use, unless `resume` is set and it holds a run of the same settings and data."""
    if not (output / _SETTINGS).is_file():
        if not (stages[0].recipe.resume and output.is_dir() and all(p.suffix == ".part" for p in output.iterdir())):
            check_unused(output)
        return
    if not stages[0].recipe.resume:
        raise InputError(f"{output} is already in use. Add --resume to go on with its run, or choose another folder.")
    saved = json.loads((output / _SETTINGS).read_bytes())
    stored = saved["stages"]
    for number, (old, new) in enumerate(zip(stored, _settings(stages)), 1):
        if changed := [f"{name} was {old[name]!r}" for name in new if old.get(name, new[name]) != new[name]]:
            raise InputError(f"Cannot resume {output} with other settings: in stage {number}, {changed[0]}.")
    if len(stored) != len(stages):
        raise InputError(f"Cannot resume {output} with other settings: it had {len(stored)} stages.")
    for source, digest in _data_digests(stages).items():
        if saved.get("data", {}).get(source, digest) != digest:
            raise InputError(f"Cannot resume {output}: the data in {source} has changed since the run began.")


def claim_folder(output: Path, stages: list[Stage]) -> None:
    output.mkdir(parents=True, exist_ok=True)
    write_json(output / _SETTINGS, {"stages": _settings(stages), "data": _data_digests(stages)})


def last_whole_checkpoint(folder: Path) -> str | None:
    """Find the checkpoint to resume from. `Trainer` writes its state last, so a folder without one is removed."""
    found = [path for path in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    for path in sorted(found, key=lambda path: -int(path.name.partition("-")[2])):
        try:
            json.loads((path / "trainer_state.json").read_bytes())
        except (FileNotFoundError, ValueError):
            logger.warning(f"Removing {path}: the run was stopped while saving it.")
            shutil.rmtree(path)
            continue
        if damaged := _damaged_file(path):
            logger.warning(f"Passing over {path}: {damaged.name} is damaged or incomplete.")
            continue
        if not any(path.glob("optimizer*")) and not any(path.glob("global_step*")):  # the second is DeepSpeed's
            raise InputError(
                f"{path} has no optimiser state, as with save_only_model, so its run cannot go on exactly. "
                "Start a new run with that folder as the model."
            )
        logger.info(f"Resuming from {path}.")
        return str(path)
    return None


def _damaged_file(checkpoint: Path) -> Path | None:
    """Find a file that was cut short. Both formats state their own extent, so no tensor has to be read."""
    for path in sorted(checkpoint.iterdir()):
        if path.suffix in (".pt", ".pth") and not zipfile.is_zipfile(path):
            return path
        if path.suffix == ".safetensors" and not is_whole_safetensors(path):
            return path
    return None


def _data_digests(stages: list[Stage]) -> dict[str, str]:
    """Hash the contents of each source that is a local file or folder. A copy of the data has the same digest."""
    digests = {}
    for name in {str(as_source(given)) for stage in stages for given in stage.recipe.data or []}:
        if files := as_source(name).local_files():
            contents = b"".join(_digest(path.resolve(), path.stat().st_mtime_ns) for path in files)
            digests[name] = hashlib.sha256(contents).hexdigest()
    return digests


@functools.cache
def _digest(path: Path, modified: int) -> bytes:
    """Hash a file. `modified` is part of the cache's key, so that a file is read again only if it has changed."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _settings(stages: list[Stage]) -> list[dict[str, object]]:
    """Return the settings that bear on the weights, as JSON gives them back."""
    kept = [{k: v for k, v in (vars(s.recipe) | s.arguments).items() if not _NOT_STORED.fullmatch(k)} for s in stages]
    return json.loads(json.dumps(kept, default=str))
