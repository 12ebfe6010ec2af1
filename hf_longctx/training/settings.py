"""Reads a YAML recipe and command-line flags into the stages of a run. Flags win."""

import argparse
import dataclasses
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import yaml
from transformers import HfArgumentParser
from transformers.integrations import get_available_reporting_integrations

from hf_longctx.messages import InputError, unknown
from hf_longctx.training.arguments import LongCtxTrainingArguments
from hf_longctx.training.recipe import Recipe, Stage
from hf_longctx.training.resume import stored_stages

_MAPPINGS = ("architecture", "method_params", "columns", "dpo_params")
_WHOLE_RUN = ("model", "architecture", "tokenizer", "output_dir", "resume")
_MOST_BYTES = 1 << 20
_MOST_VALUES = 1 << 19  # with aliases written out; a recipe of that size without any has no more
_NAMES = ("model", "tokenizer", "output_dir", "run_name", "data", "eval_data", "path", "name", "split")


class _Loader(yaml.SafeLoader):
    """A repeated key is an error: YAML would keep the last in silence."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        names = [_setting_name(key.value) for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if names[index] in names[:index]:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
        for name, (_, value) in zip(names, node.value):
            for item in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                if name in _NAMES and isinstance(item, yaml.ScalarNode) and not item.tag.endswith(":null"):
                    item.tag = "tag:yaml.org,2002:str"  # a folder named 1.10 is not the number 1.1
        return super().construct_mapping(node, deep)

    def construct_document(self, node: yaml.Node) -> Any:
        """A few aliases of aliases stand for billions of values, so they are counted first."""
        waiting = [node]
        for _ in range(_MOST_VALUES):
            if not waiting:
                return super().construct_document(node)
            found = waiting.pop()
            if isinstance(found, yaml.CollectionNode):
                waiting += [pair[1] for pair in found.value] if isinstance(found, yaml.MappingNode) else found.value
            if len(waiting) > _MOST_VALUES:
                break
        raise yaml.MarkedYAMLError(problem=f"its aliases stand for more than {_MOST_VALUES:,} values")


# YAML 1.1 reads 1e-4 as a string.
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), "-+0123456789")


class _Parser(HfArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(re.sub(r"^argument --(\w+)\S*:", r"\1:", message) + ".")


def read_settings(path: Path | None, flags: Sequence[str] = ()) -> list[Stage]:
    """A stage's own keys win over those at the top of the recipe."""
    shared = {_setting_name(key): value for key, value in ({} if path is None else _read_file(path)).items()}
    stages = shared.pop("stages", [{}])
    if not stages or not isinstance(stages, list) or not all(isinstance(stage, dict) for stage in stages):
        raise InputError("stages must be a list, with `key: value` pairs in each item.")
    for key in {_setting_name(key) for stage in stages for key in stage} & set(_WHOLE_RUN):
        raise InputError(f"{key} belongs to the whole run. Move it from the stage to the top of the recipe.")
    merged = [shared | {_setting_name(key): value for key, value in own.items()} for own in stages]
    read = [_read_stage(given, flags, index) for index, given in enumerate(merged)]
    for name, value in read[0].arguments.items():  # only the first stage's are heeded
        if re.fullmatch(r"push_to_hub|hub_\w+", name) and any(stage.arguments[name] != value for stage in read):
            raise InputError(f"{name} belongs to the whole run. Move it from the stage to the top of the recipe.")
    return read


def _read_stage(given: dict[str, Any], flags: Sequence[str], index: int) -> Stage:
    parser = _Parser((Recipe, LongCtxTrainingArguments), allow_abbrev=False, add_help=False)
    actions = {action.dest: action for action in reversed(parser._actions)}  # a --no_x twin comes second
    for name in _MAPPINGS:
        actions[name].type = str
    actions["learning_rate"].default = None
    for flag in flags:
        if flag.startswith("--") and (name := flag.split("=")[0]) not in parser._option_string_actions:
            raise unknown("flag", name, [f"--{known}" for known in actions])

    # A recipe's values go through the same parser as flags, so that both are checked alike.
    values = argparse.Namespace()
    for name, value in given.items():
        if name not in actions:
            raise unknown("recipe key", name, [*actions, "stages"])
        if value is not None:
            _parse(parser, _as_flags(name, value, actions[name]), values)
    _parse(parser, flags, values)
    for name in _MAPPINGS:
        if (text := getattr(values, name)) is not None:
            setattr(values, name, _mapping(text, name))
    if not values.output_dir:
        raise InputError("Give an output_dir for the trained model.")
    if values.learning_rate is None:
        values.learning_rate = _default_learning_rate(values, index)

    def chosen(kind: Any) -> dict[str, Any]:
        return {f.name: getattr(values, f.name) for f in dataclasses.fields(kind) if f.init}

    stage = Stage(Recipe(**chosen(Recipe)), chosen(LongCtxTrainingArguments))
    try:
        args = LongCtxTrainingArguments(**stage.arguments)
    except ValueError as error:
        raise InputError(str(error)) from error
    for name in set(args.report_to) - set(get_available_reporting_integrations()):
        raise InputError(f"report_to names {name}, which is unknown or not installed.")
    if args.resume_from_checkpoint:
        raise InputError("Use --resume in place of resume_from_checkpoint: it finds the last whole checkpoint.")
    if stage.recipe.streaming and args.max_steps <= 0:
        raise InputError("A stream has no length, so streaming needs max_steps.")
    return stage


def _default_learning_rate(values: argparse.Namespace, index: int) -> float:
    """DPO needs far smaller steps than fine-tuning. A run that is resumed keeps the rate that it began with."""
    if values.objective != "dpo":
        return LongCtxTrainingArguments.learning_rate
    stored = stored_stages(Path(values.output_dir)) if values.resume else []
    if index < len(stored):
        return stored[index]["learning_rate"]
    return 1e-5 if values.lora_rank else 1e-6


def _setting_name(key: object) -> str:
    return str(key).lower().replace("-", "_")


def _parse(parser: _Parser, flags: Sequence[str], values: argparse.Namespace) -> None:
    if extra := parser.parse_known_args(flags, values)[1]:
        raise InputError(f"Unexpected argument {extra[0]!r}.")


def _as_flags(name: str, value: Any, action: argparse.Action) -> list[str]:
    if isinstance(value, list):
        if action.nargs != "+" and len(value) > 1:
            raise InputError(f"{name} takes one value, not a list.")
        return [f"--{name}", *map(_as_text, value)] if value or action.nargs != "+" else []
    if isinstance(value, bool) and action.choices:  # YAML reads the strategy `no` as false
        value = "yes" if value else "no"
    if isinstance(value, float) and value.is_integer() and action.type is int:
        value = int(value)
    return [f"--{name}={_as_text(value)}"]


def _as_text(value: Any) -> str:
    return json.dumps(value, default=str) if isinstance(value, dict) else str(value)


def _read_file(path: Path) -> dict[Any, Any]:
    if not path.is_file():
        raise InputError(f"There is no recipe file {path}.")
    if path.stat().st_size > _MOST_BYTES:
        raise InputError(f"{path} is over 1 MiB, which is too large for a recipe.")
    return _mapping(path.read_bytes(), str(path))


def _mapping(text: str | bytes, where: str) -> dict[Any, Any]:
    try:
        value = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{where}{line}: {error.problem}.") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{where} is not YAML in UTF-8: {str(error).splitlines()[0]}") from None
    if value is not None and not isinstance(value, dict):
        raise InputError(f"{where} must hold `key: value` pairs.")
    return value or {}
