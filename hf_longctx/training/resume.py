"""What a run leaves in its folder, so that it can be killed at any moment and go on."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

from hf_longctx.checkpoints.output import check_unused, write_json
from hf_longctx.messages import InputError, logger
from hf_longctx.training.arguments import default_bf16
from hf_longctx.training.recipe import Stage

_SETTINGS = "settings.json"
# These leave the trained weights as they are.
_MAY_CHANGE = re.compile(r"resume|output_dir|(save|logging|dataloader)_.*|disable_tqdm|report_to|run_name|local_rank")
_SECRET = re.compile(r".*token")


def settle_precision(output: Path, stages: list[Stage]) -> list[Stage]:
    """Give `bf16` a value in each stage that leaves it open. A run that began without it goes on without it."""
    resumes = stages[0].recipe.resume and (output / _SETTINGS).is_file()
    stored = json.loads((output / _SETTINGS).read_bytes())["stages"] if resumes else []
    settled = []
    for index, (recipe, arguments) in enumerate(stages):
        if arguments["bf16"] is None:
            began_without = index < len(stored) and not stored[index].get("bf16")
            arguments = arguments | {"bf16": not began_without and default_bf16(arguments)}
        settled.append(Stage(recipe, arguments))
    return settled


def check_folder(output: Path, stages: list[Stage]) -> None:
    """Without `resume` the folder must be unused. With it, it may hold a run of the same settings."""
    if not (output / _SETTINGS).is_file():
        if not (stages[0].recipe.resume and output.is_dir() and all(p.suffix == ".part" for p in output.iterdir())):
            check_unused(output)
        return
    if not stages[0].recipe.resume:
        raise InputError(f"{output} is already in use. Add --resume to go on with its run, or choose another folder.")
    stored = json.loads((output / _SETTINGS).read_bytes())["stages"]
    for number, (old, new) in enumerate(zip(stored, _settings(stages)), 1):
        if changed := [f"{name} was {old[name]!r}" for name in new if old.get(name, new[name]) != new[name]]:
            raise InputError(f"Cannot resume {output} with other settings: in stage {number}, {changed[0]}.")
    if len(stored) != len(stages):
        raise InputError(f"Cannot resume {output} with other settings: it had {len(stored)} stages.")


def claim_folder(output: Path, stages: list[Stage]) -> None:
    output.mkdir(parents=True, exist_ok=True)
    write_json(output / _SETTINGS, {"stages": _settings(stages)})


def last_whole_checkpoint(folder: Path) -> str | None:
    """`Trainer` writes its state last. A later folder without one was cut short, and is removed."""
    found = [path for path in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    for path in sorted(found, key=lambda path: -int(path.name.partition("-")[2])):
        try:
            json.loads((path / "trainer_state.json").read_bytes())
        except (FileNotFoundError, ValueError):
            logger.warning(f"Removing {path}: the run was stopped while saving it.")
            shutil.rmtree(path)
        else:
            logger.info(f"Resuming from {path}.")
            return str(path)
    return None


def _settings(stages: list[Stage]) -> list[dict[str, Any]]:
    """Those that bear on the weights, as JSON gives them back."""
    everything = [vars(recipe) | arguments for recipe, arguments in stages]
    kept = [{k: v for k, v in s.items() if not (_MAY_CHANGE.fullmatch(k) or _SECRET.fullmatch(k))} for s in everything]
    return json.loads(json.dumps(kept, default=str))
