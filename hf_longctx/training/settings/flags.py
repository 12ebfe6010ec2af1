"""Reads command-line flags into the values that a recipe would give."""

from collections.abc import Mapping, Sequence

from pydantic.fields import FieldInfo

from hf_longctx.messages import InputError, unknown
from hf_longctx.training.settings.fields import kinds_of
from hf_longctx.training.settings.yaml_text import read_mapping, setting_name


def read_flags(words: Sequence[str], known: Mapping[str, FieldInfo]) -> dict[str, object]:
    """Return each flag's value as text, which the settings then validate.

    A flag that is repeated adds to a list or a mapping. For any other setting, the last one wins.
    """
    values: dict[str, list[str]] = {}
    for flag, *given in _grouped(words):
        name = setting_name(flag.removeprefix("--"))
        if name not in known and name.removeprefix("no_") in known and not given:
            name, given = name.removeprefix("no_"), ["false"]
        if name not in known:
            raise unknown("flag", flag, [f"--{name}" for name in known])
        kinds = kinds_of(known[name].annotation)
        if not given and bool not in kinds:
            raise InputError(f"{flag} needs a value.")
        if len(given) > 1 and list not in kinds:
            raise InputError(f"Unexpected argument {given[1]!r}.")
        values.setdefault(name, []).extend(given or ["true"])
    return {name: _value(name, given, kinds_of(known[name].annotation)) for name, given in values.items()}


def _grouped(words: Sequence[str]) -> list[list[str]]:
    """Return each flag with the words that follow it."""
    groups: list[list[str]] = []
    for word in words:
        if word.startswith("--"):
            groups.append(word.split("=", 1))
        elif groups:
            groups[-1].append(word)
        else:
            raise InputError(f"Unexpected argument {word!r}.")
    return groups


def _value(name: str, given: list[str], kinds: set[type]) -> object:
    if len(given) > 1 and list in kinds:
        return given
    if len(given) > 1 and dict in kinds:
        return {key: value for text in given for key, value in read_mapping(text, name).items()}
    return given[-1]
