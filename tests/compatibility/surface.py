"""What programs may rely on: for each public name and command, its parameters with their places and defaults.

`python -m tests.compatibility.surface` pins what is new. It refuses to pin a break.
"""

import dataclasses
import inspect
from pathlib import Path

import typer
from transformers import PreTrainedConfig, TrainingArguments

import hf_longctx as lc
from hf_longctx.cli import app
from hf_longctx.models.extension import METHODS, method_parameters
from hf_longctx.training.recipe.fields import Recipe

PINNED = Path(__file__).with_suffix(".txt")


def pinned():
    return {name: words.split() for name, _, words in (line.partition(":") for line in PINNED.read_text().splitlines())}


def current():
    found = {f"method {name}": [f"{p}=" for p in method_parameters(name)] for name in METHODS}
    found["recipe"] = _fields(Recipe)
    for module in (lc, lc.ops, lc.evaluation):
        for name in module.__all__:
            found |= _described(f"{module.__name__}.{name}", getattr(module, name))
    return found | _commands("hf-longctx", typer.main.get_command(app))


def breaks(old, new):
    """A word that is gone or changed, or a new one that has no default."""
    lost = [f"{name} is gone" for name in old.keys() - new.keys()]
    for name in old.keys() & new.keys():
        lost += [f"{name} lost {word}" for word in old[name] if word not in new[name]]
        lost += [
            f"{name} now needs {word}" for word in new[name] if word not in old[name] and not set(word) & set("=*")
        ]
    return sorted(lost)


def _described(name, value):
    if inspect.isfunction(value):
        return {name: _parameters(value)}
    if not inspect.isclass(value):
        return {name: []}
    if base := next((base for base in (PreTrainedConfig, TrainingArguments) if issubclass(value, base)), None):
        return {name: _fields(value, base)}
    own = {key for kind in value.__mro__ if kind.__module__.startswith("hf_longctx") for key in vars(kind)}
    methods = own & {"__init__", "__call__", "forward", "generate", "push_to_hub", "save_pretrained", "load"}
    return {name: []} | {f"{name}.{key}": _parameters(getattr(value, key)) for key in sorted(methods)}


def _parameters(function):
    words = []
    for place, p in enumerate(p for p in inspect.signature(function).parameters.values() if p.name != "self"):
        stars = {p.VAR_POSITIONAL: "*", p.VAR_KEYWORD: "**", p.KEYWORD_ONLY: ""}.get(p.kind, f"{place}.")
        words.append(stars if "*" in stars else stars + p.name + _default(p.default, p.default is p.empty))
    return words


def _fields(kind, base=None):
    """Those that `base` has belong to transformers, and change with its version."""
    theirs = {field.name for field in dataclasses.fields(base)} if base else ()
    fields = [field for field in dataclasses.fields(kind) if field.name not in (*theirs, "format_version")]
    return [f.name + _default(f.default_factory() if f.default is dataclasses.MISSING else f.default) for f in fields]


def _commands(name, command):
    if hasattr(command, "commands"):
        return {k: v for key, sub in command.commands.items() for k, v in _commands(f"{name} {key}", sub).items()}
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    names = [f"{arguments.index(p)}" if p in arguments else "/".join(p.opts + p.secondary_opts) for p in command.params]
    return {name: [word + _default(p.default, p.required) for word, p in zip(names, command.params)]}


def _default(value, required=False):
    return "" if required else "=" + ascii(str(value) if isinstance(value, Path) else value).replace(" ", "")


if __name__ == "__main__":
    assert not (broken := breaks(pinned(), current())), broken
    PINNED.write_text("".join(f"{name}: {' '.join(words)}".strip() + "\n" for name, words in current().items()))
