"""What programs may rely on: the names, parameters and flags that the manual shows, with their places and defaults.

`python -m tests.compatibility.surface` pins what is new. It refuses to pin a break, unless it is given `--break`; each
break then needs its upgrade step in CHANGELOG.md. What is pinned stays pinned, even if the manual drops it.
"""

import dataclasses
import inspect
import re
import sys
from pathlib import Path

import typer
from transformers import PreTrainedConfig, TrainingArguments

import hf_longctx as lc
from hf_longctx.cli import app
from hf_longctx.models.extension import METHODS, method_parameters
from hf_longctx.training.recipe.settings import own_settings
from tests.manual import MANUAL, code_of

PINNED = Path(__file__).with_suffix(".txt")


def pinned():
    return {name: words.split() for name, _, words in (line.partition(":") for line in PINNED.read_text().splitlines())}


def current():
    """All that the public names and the commands take, whether the manual shows it or not."""
    found = {f"method {name}": [f"{p}=" for p in method_parameters(name)] for name in METHODS}
    found["recipe"] = [name + _default(field.default) for name, field in own_settings().items()]
    for module in (lc, lc.ops, lc.evaluation):
        for name in module.__all__:
            found |= _described(f"{module.__name__}.{name}", getattr(module, name))
    return found | _commands("hf-longctx", typer.main.get_command(app))


def promised(surface, earlier, pages=MANUAL):
    """The part of `surface` that the pages show as code, or that was pinned `earlier`."""
    code = " ".join(code for page in pages for code in code_of(page.read_text("utf-8")))
    shown = {word.replace("_", "-") for word in re.findall(r"--[\w-]+|\w+", code)}
    shown |= {word.removeprefix("--") for word in shown}  # a recipe's key may be shown as a flag

    def is_shown(name):
        return any(spelling.replace("_", "-") in shown for spelling in name.split("/"))

    found = {}
    for name, words in surface.items():
        *_, owner, last = ["", *re.split(r"[. ]", name)]
        is_called = last in ("__init__", "__call__", "forward")  # by the name of the class or its object
        if name in earlier or name == "recipe" or is_shown(owner if is_called else last):
            kept = set(map(_name, earlier.get(name, ())))
            found[name] = [word for word in words if "=" not in word or _name(word) in kept or is_shown(_name(word))]
    return found


def _name(word):
    """The parameter or flag, without its place and its default."""
    return re.sub(r"^\d+\.|=.*", "", word)


def breaks(old, new):
    """A word that is gone or changed, or a new one that has no default."""
    lost = [f"{name} is gone" for name in old.keys() - new.keys()]
    for name in old.keys() & new.keys():
        kept = {*new[name], *(word.partition("=")[0] for word in new[name])}  # to gain a default is no break
        lost += [f"{name} lost {word}" for word in old[name] if word not in kept]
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


def pin(surface):
    PINNED.write_text("".join(f"{name}: {' '.join(words)}".strip() + "\n" for name, words in surface.items()))


if __name__ == "__main__":
    print(*(broken := breaks(pinned(), current())), sep="\n")
    if broken and "--break" not in sys.argv:
        sys.exit("These break programs, so nothing was pinned.")
    pin(promised(current(), pinned()))
