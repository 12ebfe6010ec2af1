"""Reads a YAML recipe and command-line flags into the settings of a run and of its stages."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from hf_longctx.messages import InputError, check_known, say_once
from hf_longctx.training.settings.fields import BINDING, RunSettings
from hf_longctx.training.settings.flags import read_flags
from hf_longctx.training.settings.yaml_text import read_file, setting_name
from hf_longctx.training.stages import STAGES
from hf_longctx.training.stages.base.arguments import Arguments
from hf_longctx.training.stages.base.stage import Stage

Values = dict[str, object]
_SAME_IN_EACH_STAGE = re.compile(r"push_to_hub|hub_\w+|save_on_each_node")


@dataclass(frozen=True)
class StageSettings:
    stage: Stage
    arguments: Arguments
    given: frozenset[str]  # the names that the user set, of both
    folder: Path  # the last stage's is `output_dir`, and the others' lie inside that


@dataclass(frozen=True)
class Recipe:
    run: RunSettings
    stages: list[StageSettings]


def own_settings() -> dict[str, FieldInfo]:
    """Return the settings of a run and of every kind of stage. A recipe also takes the training arguments."""
    groups: list[type[BaseModel]] = [RunSettings, *STAGES.values()]
    return {name: field for group in groups for name, field in group.model_fields.items()}


def read_settings(path: Path | None, flags: Sequence[str] = ()) -> Recipe:
    """Read a recipe. Flags win over a stage's own keys, and those over the keys at the top."""
    known = own_settings() | Arguments.model_fields
    shared, stages = _split({} if path is None else read_file(path))
    for keys in (shared, *stages):
        check_known("recipe key", keys, [*known, "stages"])
    if misplaced := [name for own in stages for name in own if name in RunSettings.model_fields]:
        raise _belongs_to_the_run(misplaced[0])

    flagged = read_flags(flags, known)
    run = RunSettings.read(_among(_set(shared | flagged), RunSettings.model_fields))
    values = [_set(shared | own | flagged) for own in stages]
    folders = [*(run.output / f"stage-{number}" for number in range(1, len(stages))), run.output]
    read = [read_stage(given, folder, run.model) for given, folder in zip(values, folders)]

    for name in filter(_SAME_IN_EACH_STAGE.fullmatch, Arguments.model_fields):
        if len({getattr(settings.arguments, name) for settings in read}) > 1:
            raise _belongs_to_the_run(name)
    used_anywhere = {name for settings in read for name in settings.given if settings.stage.uses(name)}
    for number, (settings, own, given) in enumerate(zip(read, stages, values), 1):
        unused = {name for name in given.keys() - RunSettings.model_fields.keys() if not settings.stage.uses(name)}
        _report_unused(number, settings.stage, {n: given[n] for n in unused if n in own or n not in used_anywhere})
    return Recipe(run, read)


def read_stage(values: Mapping[str, object], folder: Path, model: str | None) -> StageSettings:
    """Read one stage from the values that its kind knows."""
    objective = str(values.get("objective", Stage.model_fields["objective"].default))
    check_known("objective", [objective], STAGES)
    kind = STAGES[objective]
    stage = kind.read(_among(values, kind.model_fields), model)
    arguments = Arguments.read(stage.default_arguments() | _among(values, Arguments.model_fields), model)
    if stage.streams() and arguments.max_steps <= 0:
        raise InputError("A stream has no length, so streaming needs max_steps.")
    arguments.check()
    return StageSettings(stage, arguments, frozenset(values), folder)


def _split(recipe: Mapping[object, object]) -> tuple[Values, list[Values]]:
    """Return the keys at the top of a recipe, and each stage's own."""
    shared = {setting_name(key): value for key, value in recipe.items()}
    stages = shared.pop("stages", [{}])
    if not stages or not isinstance(stages, list) or not all(isinstance(stage, dict) for stage in stages):
        raise InputError("stages must be a list, with `key: value` pairs in each item.")
    return shared, [{setting_name(key): value for key, value in own.items()} for own in stages]


def _set(values: Values) -> Values:
    """Leave out the keys without a value, which stand for their defaults."""
    return {name: value for name, value in values.items() if value is not None and value != []}


def _among(values: Mapping[str, object], fields: Mapping[str, FieldInfo]) -> Values:
    return {name: value for name, value in values.items() if name in fields}


def _belongs_to_the_run(name: str) -> InputError:
    return InputError(f"{name} belongs to the whole run. Move it from the stage to the top of the recipe.")


def _report_unused(number: int, stage: Stage, unused: Values) -> None:
    fields = own_settings()
    for name, value in sorted(unused.items()):
        is_on = str(value).lower() not in ("false", "no", "0")
        if is_on and name in fields and BINDING in fields[name].metadata:
            raise InputError(f"A {stage.objective} stage takes no {name}. Leave it out, or give it to other stages.")
    if unused:
        say_once(f"Stage {number} ({stage.objective}) does not use these settings: {', '.join(sorted(unused))}.")
