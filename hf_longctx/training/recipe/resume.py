"""Keeps a run's settings in its folder, so that a run that was stopped goes on as it began."""

import contextlib
import functools
import hashlib
import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from hf_longctx.data.reading.sources import as_source
from hf_longctx.hub.folder import read_json
from hf_longctx.messages import InputError
from hf_longctx.models.extension import make_plan
from hf_longctx.outputs.whole import check_unused, write_json
from hf_longctx.training.engine.arguments import default_bf16
from hf_longctx.training.recipe.settings import Recipe, StageSettings
from hf_longctx.training.settings.fields import Settings
from hf_longctx.training.stages.base.plan import StagePlan

FORMAT = 2  # of settings.json. The first has no number in it.
_SETTINGS = "settings.json"
# These leave the trained weights as they are, and a token is also a secret.
_NOT_STORED = re.compile(
    r"resume|output_dir|(save|logging|dataloader)_(?!drop_last).*|disable_tqdm|report_to|run_name|local_rank|debug"
    r"|include_num_input_tokens_seen|push_.*|hub_.*|eval_questions|verdict_rows"
)
Stored = dict[str, Any]


def read_stored(recipe: Recipe) -> Stored | None:
    """Return what the folder's run began with, or None for a new run. Refuse a folder that is in use otherwise."""
    output = recipe.run.output
    if not (output / _SETTINGS).is_file():
        check_unused(output)
        return None
    if not recipe.run.resume:
        raise InputError(f"{output} is already in use. Add --resume to go on with its run, or choose another folder.")
    stored: Stored = {"format_version": 1} | read_json(output / _SETTINGS)
    if stored["format_version"] > FORMAT:
        raise InputError(f"The run in {output} has a newer format than this hf_longctx reads. Upgrade hf_longctx.")
    if len(stored.get("stages", ())) != len(recipe.stages):
        raise InputError(f"Cannot resume {output} with other settings: it had {len(stored.get('stages', ()))} stages.")
    return stored


def settle(recipe: Recipe, stored: Stored | None) -> Recipe:
    """Settle the defaults that depend on the machine or the release. Refuse to resume with other settings or data."""
    if stored is None:
        return replace(recipe, stages=[_with_precision(settings, True) for settings in recipe.stages])
    stages = [_as_it_began(recipe, index, stored) for index in range(len(recipe.stages))]
    for source, digest in _data_digests(recipe).items():
        if stored.get("data", {}).get(source, digest) != digest:
            raise InputError(
                f"Cannot resume {recipe.run.output}: the data in {source} has changed since the run began."
            )
    return replace(recipe, stages=stages)


def claim_folder(recipe: Recipe) -> None:
    recipe.run.output.mkdir(parents=True, exist_ok=True)
    stages = [_kept(recipe.run, settings.stage, settings.arguments) for settings in recipe.stages]
    write_json(
        recipe.run.output / _SETTINGS, {"format_version": FORMAT, "stages": stages, "data": _data_digests(recipe)}
    )


def as_in_first_format(plans: list[StagePlan]) -> list[StagePlan]:
    """Give the stages the rows that their checkpoints were made on.

    A run of that format kept the copies of its held-out text, and dropped the pairs beyond its original context.
    """
    extended = next((plan.config for plan in plans if plan.config.extension), None)
    original = extended and make_plan(extended, extended.context_length).length
    changed = []
    for plan in plans:
        stage = plan.stage
        if stage.objective == "dpo" and original and plan.config.extension and not stage.model_dump()["row_length"]:
            stage = stage.model_copy(update={"row_length": min(plan.length, original)})
        changed.append(replace(plan, stage=stage, is_first_format=True))
    return changed


def _with_precision(settings: StageSettings, may_mix: bool) -> StageSettings:
    """Give `bf16` a value if the stage leaves it open."""
    if settings.arguments.bf16 is not None:
        return settings
    return _with_arguments(settings, {"bf16": may_mix and default_bf16(dict(settings.arguments))})


def _with_arguments(settings: StageSettings, changes: dict[str, Any]) -> StageSettings:
    return replace(settings, arguments=settings.arguments.model_copy(update=changes))


def _as_it_began(recipe: Recipe, index: int, run: Stored) -> StageSettings:
    """Give a stage the defaults that it began with, and refuse any other change."""
    stored = run["stages"][index]
    settings = _with_precision(recipe.stages[index], may_mix=bool(stored.get("bf16")))
    defaults = settings.stage.default_arguments().keys() - settings.given  # a later release may have others
    stored_unused_values = run["format_version"] == 1 and stored["objective"] == "recall"
    if not stored_unused_values:
        settings = _with_arguments(settings, {name: stored[name] for name in defaults if name in stored})

    began = {name: stored[name] for name in ("objective", *_kept(recipe.run)) if name in stored}
    if stored["objective"] == settings.stage.objective:  # another kind of stage could not read the rest
        began |= _read_again(type(settings.stage), stored) | _read_again(type(settings.arguments), stored)

    for name, value in _kept(recipe.run, settings.stage, settings.arguments).items():
        if name not in defaults and began.get(name, value) != value:
            change = f"in stage {index + 1}, {name} was {began[name]!r}"
            raise InputError(f"Cannot resume {recipe.run.output} with other settings: {change}.")
    return settings


def _read_again(group: type[Settings], stored: Stored) -> dict[str, Any]:
    """Read a group's stored settings as those of a recipe are read, so that 16k equals 16384."""
    names = [name for name in stored if name in group.model_fields and not _NOT_STORED.fullmatch(name)]
    read = _kept(group.read({name: stored[name] for name in names}, stored["model"]))
    return {name: read[name] for name in names if name in read}


def _kept(*groups: Settings) -> dict[str, Any]:
    """Return the settings that bear on the weights, as JSON gives them back."""
    values = {name: value for group in groups for name, value in group.model_dump(mode="json").items()}
    return {name: _without_json_text(value) for name, value in values.items() if not _NOT_STORED.fullmatch(name)}


def _without_json_text(value: Any) -> Any:
    """Turn a mapping that was given as JSON text into the mapping."""
    if isinstance(value, list):
        return list(map(_without_json_text, value))
    if isinstance(value, str) and value.startswith("{"):
        with contextlib.suppress(ValueError):
            return json.loads(value)
    return value


def _data_digests(recipe: Recipe) -> dict[str, str]:
    """Hash the contents of each source that is a local file or folder. A copy of the data has the same digest."""
    digests = {}
    for name in {str(as_source(given)) for settings in recipe.stages for given in settings.stage.data or []}:
        if files := as_source(name).local_files():
            contents = b"".join(_digest(path.resolve(), path.stat().st_mtime_ns) for path in files)
            digests[name] = hashlib.sha256(contents).hexdigest()
    return digests


@functools.cache
def _digest(path: Path, modified: int) -> bytes:
    """Hash a file. `modified` is part of the cache's key, so that a file is read again only if it has changed."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
