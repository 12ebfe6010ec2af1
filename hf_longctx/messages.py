"""Errors for bad input, notices that are logged once, and progress bars."""

import difflib
import functools
import logging
import sys
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import tqdm.auto

logger = logging.getLogger("hf_longctx")

LARGEST_SIZE = 2**31 - 1  # packed rows store their positions in 32 bits
SECONDS_BETWEEN_LINES = 30  # of progress, in a log
# Settings with another limit. Something is built or started for each sample, trial or worker before the work begins.
_LARGEST = {"samples": 10**5, "budget": 10**5, "search_documents": 10**5, "workers": 1024, "seed": 2**63 - 1}
_LARGEST |= {"limit": 2**63 - 1, "rope_theta": 10**38}  # float32 holds no larger base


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
    """Return the error for a name outside a fixed set. It offers the nearest name, or all of them if they are few."""
    names = list(known)
    if match := nearest(str(name), names):
        return InputError(f"Unknown {what} {name!r}. Did you mean {match!r}?")
    choices = f" Choose from: {', '.join(names)}." if 0 < len(names) <= 12 else ""
    return InputError(f"Unknown {what} {name!r}.{choices}")


def check_known(what: str, names: Iterable[str], known: Collection[str]) -> None:
    if strange := [name for name in names if name not in known]:
        raise unknown(what, strange[0], known)


def check_sizes(settings: Mapping[str, object]) -> None:
    """Refuse a whole number that is too large to be a length or a count."""
    for name, value in settings.items():
        largest = _LARGEST.get(name, LARGEST_SIZE)
        if isinstance(value, int) and value > largest:
            raise InputError(f"{name} must be at most {largest:,}, not {value:,}.")


def draws_bars() -> bool:
    """Whether stderr is a terminal or a notebook. Otherwise it is a log, which must hold plain lines."""
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


def progress(items: Iterable[Any] | None = None, description: str = "", **options: Any) -> tqdm.tqdm:
    """Show progress, with the time spent and the time left. It is used as `tqdm` is, and takes its options.

    A terminal gets a bar. A log gets a plain line twice a minute, and none for work that takes less than that.
    """
    if draws_bars():
        return tqdm.auto.tqdm(items, description, **options)
    return _Lines(items, description, **options | {"leave": False, "ncols": 0})


class _Lines(tqdm.tqdm):
    """A progress bar that prints whole lines, and never moves the cursor."""

    printed_at = 0.0  # in seconds since the start

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        elapsed = self.format_dict["elapsed"]
        is_due = elapsed - self.printed_at >= SECONDS_BETWEEN_LINES
        is_closing = msg == ""
        if is_due or (is_closing and self.printed_at):
            self.printed_at = elapsed
            print(self, file=self.fp, flush=True)
        return False  # there is nothing for tqdm to wipe

    def clear(self, nolock: bool = False) -> None:
        pass
