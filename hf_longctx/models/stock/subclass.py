"""Adds our methods to one object of a stock class, and leaves the class itself as it is."""

import inspect
from collections.abc import Callable
from typing import Any

_MADE: dict[tuple[type, ...], type] = {}


def subclass(stock: type, bases: tuple[type, ...], members: Callable[[type], dict[str, object]]) -> type:
    """Make a class of `bases`, which include `stock`. It takes the stock name, by which transformers finds a class."""

    def reduce(self: object, protocol: int) -> tuple[object, ...]:  # pickle would find the stock class by that name
        return _empty, (stock, bases, members), vars(self)

    common = {"__module__": stock.__module__, "__doc__": stock.__doc__, "__reduce_ex__": reduce, "stock_class": stock}
    if bases not in _MADE:
        _MADE[bases] = type(stock.__name__, bases, common | members(stock))
    return _MADE[bases]


def _empty(stock: type, bases: tuple[type, ...], members: Callable[[type], dict[str, object]]) -> object:
    return object.__new__(subclass(stock, bases, members))


def by_name(method: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return all arguments of a call as keywords. Families differ in the order of their parameters."""
    return dict(zip(inspect.signature(method).parameters, args)) | kwargs if args else dict(kwargs)
