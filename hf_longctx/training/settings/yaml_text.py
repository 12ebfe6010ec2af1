"""Reads YAML as users write it in recipes and flags."""

import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml

from hf_longctx.messages import InputError

_MOST_BYTES = 1 << 20
_MOST_VALUES = 1 << 19  # with aliases written out; a recipe of that size without any has no more
_NAMES = (
    "model",
    "tokenizer",
    "output_dir",
    "run_name",
    "data",
    "eval_data",
    "eval_questions",
    "path",
    "name",
    "split",
)


class _Loader(yaml.SafeLoader):
    """Reads YAML, refuses a key that is given twice, and keeps names as text."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, object]:
        names = [setting_name(key.value) for key, _ in node.value]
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


def setting_name(key: object) -> str:
    return str(key).lower().replace("-", "_")


def read_file(path: Path) -> dict[Any, Any]:
    if not path.is_file():
        raise InputError(f"There is no recipe file {path}.")
    if path.stat().st_size > _MOST_BYTES:
        raise InputError(f"{path} is over 1 MiB, which is too large for a recipe.")
    return read_mapping(path.read_bytes(), str(path))


def read_mapping(text: str | bytes, where: str) -> dict[Any, Any]:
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
