"""How the package speaks to its user: one error type for bad input, and notices that are said once."""

import difflib
import functools
import logging
from collections.abc import Iterable

logger = logging.getLogger("hf_longctx")


class InputError(ValueError):
    """A fault that the user can mend. The message is one line and names the cause."""


class UnsupportedError(InputError):
    """A checkpoint that may be sound, but has no form in this package."""


@functools.cache
def say_once(message: str) -> None:
    logger.warning(message)


def nearest(name: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    return next(iter(difflib.get_close_matches(name.lower(), list(known), n=1, cutoff=cutoff)), None)


def unknown(what: str, name: object, known: Iterable[str]) -> InputError:
    """The error for a name outside a fixed set, with the nearest name, or all of them if they are few."""
    names = list(known)
    if match := nearest(str(name), names):
        return InputError(f"Unknown {what} {name!r}. Did you mean {match!r}?")
    choices = f" Choose from: {', '.join(names)}." if 0 < len(names) <= 12 else ""
    return InputError(f"Unknown {what} {name!r}.{choices}")
