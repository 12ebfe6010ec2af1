"""Reads a YAML recipe and command-line flags into the stages of a run. Flags win."""

import argparse
import dataclasses
import json
import re
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import NoReturn

import yaml
from transformers import HfArgumentParser
from transformers.hf_argparser import string_to_bool
from transformers.integrations import get_available_reporting_integrations

from hf_longctx.messages import InputError, check_known
from hf_longctx.training.engine.arguments import LongCtxTrainingArguments, refuse_for_our_models
from hf_longctx.training.objectives import OBJECTIVES
from hf_longctx.training.recipe.fields import Recipe, Stage
from hf_longctx.training.recipe.lengths import read_length
from hf_longctx.training.recipe.resume import stored_stages

_MAPPINGS = ("architecture", "method_params", "columns", "dpo_params", "window_params")
_LENGTHS = ("max_length", "row_length", "chunk_size")
_WHOLE_RUN = ("model", "architecture", "tokenizer", "output_dir", "resume")
_SAME_IN_EACH_STAGE = re.compile(r"push_to_hub|hub_\w+|save_on_each_node")
_NOT_IN_RECIPES = {
    "resume_from_checkpoint": "Use --resume, which finds the last whole checkpoint.",
    "do_predict": "Use `hf-longctx generate` or `hf-longctx eval` on the result.",
    **dict.fromkeys(("bf16_full_eval", "fp16_full_eval"), "It would round the weights before they are saved."),
}
_MOST_BYTES = 1 << 20
_MOST_VALUES = 1 << 19  # with aliases written out; a recipe of that size without any has no more
_NAMES = ("model", "tokenizer", "output_dir", "run_name", "data", "eval_data", "path", "name", "split")


class _Loader(yaml.SafeLoader):
    """Reads YAML, refuses a key that is given twice, and keeps names as text."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, object]:
        names = [_setting_name(key.value) for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if names[index] in names[:index]:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
        for name, (_, value) in zip(names, node.value):
            for item in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                if name in _NAMES and isinstance(item, yaml.ScalarNode) and not item.tag.endswith(":null"):
                    item.tag = "tag:yaml.org,2002:str"  # a folder named 1.10 is not the number 1.1
        return super().construct_mapping(node, deep)

    def construct_document(self, node: yaml.Node) -> object:
        """Count the values before building them, since a few aliases of aliases can stand for billions."""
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
    """Read the stages of a run. Flags win over a stage's own keys, and those over the keys at the top of the recipe."""
    shared = {_setting_name(key): value for key, value in ({} if path is None else _read_file(path)).items()}
    stages = shared.pop("stages", [{}])
    if not stages or not isinstance(stages, list) or not all(isinstance(stage, dict) for stage in stages):
        raise InputError("stages must be a list, with `key: value` pairs in each item.")
    stages = [{_setting_name(key): value for key, value in own.items()} for own in stages]
    if not (misplaced := [key for own in stages for key in own if key in _WHOLE_RUN]):
        read = [_read_stage(shared | own, flags, index) for index, own in enumerate(stages)]
        same = filter(_SAME_IN_EACH_STAGE.fullmatch, read[0].arguments)
        misplaced = [name for name in same if len({stage.arguments[name] for stage in read}) > 1]
    if misplaced:
        raise InputError(f"{misplaced[0]} belongs to the whole run. Move it from the stage to the top of the recipe.")
    return read


def _read_stage(keys: dict[str, object], flags: Sequence[str], index: int) -> Stage:
    parser = _Parser((Recipe, LongCtxTrainingArguments), allow_abbrev=False, add_help=False)
    actions = {action.dest: action for action in reversed(parser._actions)}  # a --no_x twin comes second
    defaults = vars(parser.parse_args([]))
    for action in parser._actions:
        action.default = argparse.SUPPRESS  # so that parsing gives only what the user set
        if action.type is string_to_bool:  # a bare --bf16 means true, though its default is None
            action.nargs, action.const = "?", True
        elif action.dest in (*_MAPPINGS, *_LENGTHS):
            action.type = str
    names = [flag.split("=")[0] for flag in flags if flag.startswith("--")]
    check_known("flag", [n for n in names if n not in parser._option_string_actions], [f"--{n}" for n in actions])
    check_known("recipe key", keys, [*actions, "stages"])

    # A recipe's values go through the same parser as flags, so that both are checked alike.
    given: dict[str, object] = {}
    for words in [*(_as_flags(name, value, actions[name]) for name, value in keys.items() if value is not None), flags]:
        parsed, extra = parser.parse_known_args(words)
        if extra:
            raise InputError(f"Unexpected argument {extra[0]!r}.")
        given |= {name: _mapping(text, name) if name in _MAPPINGS else text for name, text in vars(parsed).items()}
    arguments = defaults | given
    arguments |= {name: read_length(arguments[name], arguments["model"]) for name in _LENGTHS if name in given}
    if not arguments["output_dir"]:
        raise InputError("Give an output_dir for the trained model.")
    recipe = Recipe(**{field.name: arguments.pop(field.name) for field in dataclasses.fields(Recipe)})
    check_known("objective", [recipe.objective], OBJECTIVES)
    objective = OBJECTIVES[recipe.objective]
    if refused := [name for name in objective.refused if getattr(recipe, name)]:
        raise InputError(f"A {recipe.objective} stage takes no {refused[0]}. Leave it out, or give it to other stages.")
    if "learning_rate" not in given and (rate := objective.default_learning_rate(recipe)):
        stored = stored_stages(Path(arguments["output_dir"]).expanduser()) if recipe.resume else []
        arguments["learning_rate"] = stored[index]["learning_rate"] if index < len(stored) else rate  # as it began
    stage = Stage(recipe, arguments, frozenset(given))
    _check_arguments(stage)
    return stage


def _check_arguments(stage: Stage) -> None:
    """Refuse the training arguments that a recipe cannot heed."""
    try:
        args = LongCtxTrainingArguments(**stage.arguments)
    except (ValueError, TypeError, ImportError) as error:
        raise InputError(str(error)) from error
    refuse_for_our_models(args)
    if refused := [name for name in _NOT_IN_RECIPES if getattr(args, name)]:
        raise InputError(f"A recipe takes no {refused[0]}. {_NOT_IN_RECIPES[refused[0]]}")
    if missing := sorted(set(args.report_to) - set(get_available_reporting_integrations())):
        raise InputError(f"report_to names {missing[0]}, which is unknown or not installed.")
    if stage.recipe.streaming and args.max_steps <= 0:
        raise InputError("A stream has no length, so streaming needs max_steps.")
    if args.push_to_hub and args.hub_strategy in ("checkpoint", "all_checkpoints"):
        raise InputError("A recipe pushes only its final model, so hub_strategy cannot ask for checkpoints.")
    if args.deepspeed_plugin and args.deepspeed_plugin.zero_stage == 3:
        raise InputError("A recipe cannot save weights that DeepSpeed's stage 3 has split. Use fsdp.")
    if args.save_strategy == "best" and not args.metric_for_best_model:
        raise InputError("save_strategy best needs a metric_for_best_model, such as loss.")


def _setting_name(key: object) -> str:
    return str(key).lower().replace("-", "_")


def _as_flags(name: str, value: object, action: argparse.Action) -> list[str]:
    if isinstance(value, list):
        if action.nargs != "+" and len(value) > 1:
            raise InputError(f"{name} takes one value, not a list.")
        return [f"--{name}", *map(_as_text, value)] if value or action.nargs != "+" else []
    if isinstance(value, bool) and action.choices:  # YAML reads the strategy `no` as false
        value = "yes" if value else "no"
    if isinstance(value, float) and value.is_integer() and (action.type is int or name in _LENGTHS):
        value = int(value)
    return [f"--{name}={_as_text(value)}"]


def _as_text(value: object) -> str:
    return json.dumps(value, default=str) if isinstance(value, dict) else str(value)


def _read_file(path: Path) -> dict[object, object]:
    if not path.is_file():
        raise InputError(f"There is no recipe file {path}.")
    if path.stat().st_size > _MOST_BYTES:
        raise InputError(f"{path} is over 1 MiB, which is too large for a recipe.")
    return _mapping(path.read_bytes(), str(path))


def _mapping(text: str | bytes, where: str) -> dict[object, object]:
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
