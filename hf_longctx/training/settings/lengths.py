"""Reads a length as users write it: 16384, 16k, 1m, or 4x for four times the model's context."""

import re
from fractions import Fraction

from hf_longctx.checkpoints.load import read_config
from hf_longctx.messages import InputError, UnsupportedError

_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20}


def read_length(text: str, model: str | None = None, revision: str | None = None) -> int:
    """Return the number of tokens. Only a multiple needs `model`, of which it reads the config."""
    written = text.strip().lower().replace("_", "")
    if not (found := re.fullmatch(r"([-+]?\d{1,30})|(\d{1,30}(?:\.\d{1,9})?)([kmx])", written)):
        raise InputError(f"A length is a number of tokens such as 4096 or 16k, or a multiple such as 4x, not {text!r}.")
    whole, number, unit = found.groups("")
    return int(Fraction(whole or number) * (_context_of(model, revision, text) if unit == "x" else _UNITS[unit]))


def _context_of(model: str | None, revision: str | None, text: str) -> int:
    try:
        config = read_config(model, {"revision": revision})[1] if model else None
    except UnsupportedError:
        config = None
    if config is None or not config.attention_layers:
        raise InputError(f"{text} needs a model of a supported family that states a context length. Give it in tokens.")
    return config.context_length
