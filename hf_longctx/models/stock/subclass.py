"""Adds our methods to one object of a stock class, and leaves the class itself as it is."""

import inspect
from collections.abc import Callable
from typing import Any

_MADE: dict[tuple[type, ...], type] = {}
_ARGUMENTS: dict[type, tuple[type, tuple[type, ...], Callable[[type], dict[str, object]]]] = {}  # of each made class


def subclass(stock: type, bases: tuple[type, ...], members: Callable[[type], dict[str, object]]) -> type:
    """Make a class of `bases`, which include `stock`. It takes the stock name, by which transformers finds a class."""

    def reduce(self: object, protocol: int) -> tuple[object, ...]:
        return _empty, (_described(type(self)),), vars(self)

    common = {"__module__": stock.__module__, "__doc__": stock.__doc__, "__reduce_ex__": reduce, "stock_class": stock}
    if bases not in _MADE:
        _MADE[bases] = type(stock.__name__, bases, common | members(stock))
        _ARGUMENTS[_MADE[bases]] = stock, bases, members
    return _MADE[bases]


def _described(kind: type) -> Any:
    """Describe a class that was made here by its arguments, since pickle would find the stock class by its name."""
    if kind not in _ARGUMENTS:
        return kind
    stock, bases, members = _ARGUMENTS[kind]
    return _described(stock), tuple(map(_described, bases)), members


def _class_of(description: Any) -> type:
    if isinstance(description, type):
        return description
    stock, bases, members = description
    return subclass(_class_of(stock), tuple(map(_class_of, bases)), members)


def _empty(description: Any) -> object:
    return object.__new__(_class_of(description))


def by_name(method: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return all arguments of a call as keywords. Families differ in the order of their parameters."""
    return dict(zip(inspect.signature(method).parameters, args)) | kwargs if args else dict(kwargs)
