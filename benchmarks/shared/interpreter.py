"""Makes Triton's interpreter fast enough for kernels that loop over tokens. The kernels' own code still runs."""

from typing import Any

_REMEMBERED = 4096


def speed_up() -> None:
    """Skip the work that the interpreter repeats for each call of a helper, and that a compiler does only once."""
    from triton.runtime import interpreter

    patched: set[Any] = set()
    addresses: dict[tuple[int, ...], tuple[Any, Any]] = {}

    def call(helper: Any, *args: Any, **kwargs: Any) -> Any:
        # A launch patches the language for our helpers. Triton's own reach it under another name.
        if helper.fn.__module__.startswith("triton") and helper.fn not in patched:
            patched.add(helper.fn)
            interpreter._patch_lang(helper.fn)
        if helper.fn.__name__ != "_along":
            return helper.rewrite()(*args, **kwargs)
        # Most steps towards an address are the same in every turn of a loop. The arguments are kept, so ids are unique.
        key = tuple(map(id, args))
        if key not in addresses:
            if len(addresses) > _REMEMBERED:
                addresses.clear()
            addresses[key] = args, helper.rewrite()(*args)
        return addresses[key][1]

    interpreter.InterpretedFunction.__call__ = call
    # Its check for overflow triples the cost of integers, and reports nothing outside Triton's debug mode.
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)
