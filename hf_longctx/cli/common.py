"""The options that commands share, and their output: a table, or with `--json` one object alone on stdout."""

import contextlib
import inspect
import json
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any, NamedTuple, TypeVar

import torch
import typer
from rich import box
from rich.console import Console
from rich.table import Table
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from hf_longctx.checkpoints.exporting.servers import served_methods
from hf_longctx.messages import InputError, check_sizes
from hf_longctx.models import features
from hf_longctx.models.extension import METHODS, method_parameters, untrained_method
from hf_longctx.training.settings.fields import Dtype
from hf_longctx.training.settings.lengths import read_length

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object on stdout.")]
ModelArgument = Annotated[str, typer.Argument(help="A Hub id or a folder.", show_default=False)]
TokenizerOption = Annotated[str | None, typer.Option(help="A Hub id or a folder. Default: the model's.")]
DtypeOption = Annotated[Dtype, typer.Option(help="The weights' type.")]
DeviceOption = Annotated[str | None, typer.Option(help="Such as cpu or cuda:1. Default: the accelerator, if any.")]
MethodOption = Annotated[
    str | None, typer.Option(help=f"How to extend: {', '.join(METHODS)}. Default: the best one without training.")
]
ParamOption = Annotated[
    list[str] | None, typer.Option("--param", metavar="NAME=VALUE", help="Of the method, such as rope_theta=500000.")
]
ColumnOption = Annotated[list[str] | None, typer.Option(metavar="OURS=YOURS", help="A field's name, as in text=body.")]
SkipFlag = Annotated[bool, typer.Option("--skip-bad-rows", help="Leave out faulty records and files, such as scans.")]
TemplateArgOption = Annotated[
    list[str] | None, typer.Option(metavar="NAME=VALUE", help="For the chat template, as in enable_thinking=false.")
]
Shown = TypeVar("Shown")


def length_option(description: str, least: int = 1) -> Any:
    """Declare an option that takes a length. It stays `Unread` until the command's model is known."""
    return typer.Option(parser=lambda text: Unread(str(text), least), metavar="LENGTH", help=description)


class Unread(NamedTuple):
    text: str
    least: int


def read_lengths(given: dict[str, Any]) -> None:
    """Replace each length among a command's arguments with its number of tokens."""
    for name, value in given.items():
        if isinstance(value, Unread):
            given[name] = read_length(value.text, given.get("model") or given.get("tokenizer"), given.get("revision"))
            if given[name] < value.least:
                raise InputError(f"{name} must be at least {value.least}, not {given[name]}.")


def with_options(shared: type) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Make a command of a function whose first parameter is a dataclass of options that several commands share."""

    def decorate(function: Callable[..., None]) -> Callable[..., None]:
        fields = inspect.signature(shared).parameters
        own = list(inspect.signature(function).parameters.values())[1:]

        def command(**given: object) -> None:
            function(shared(**{name: given[name] for name in fields}), **{p.name: given[p.name] for p in own})

        first, *rest = fields.values()
        parameters = [first, *own, *rest]
        command.__name__, command.__doc__ = function.__name__, function.__doc__
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return command

    return decorate


def assignments(items: Iterable[str] | None) -> dict[str, str]:
    """Read the values of a flag that takes NAME=VALUE."""
    found: dict[str, str] = {}
    for item in items or ():
        name, equals, value = item.partition("=")
        if not equals:
            raise InputError(f"Expected NAME=VALUE, not {item!r}.")
        if found.setdefault(name, value) != value:
            raise InputError(f"{name} is given as both {found[name]!r} and {value!r}. Give it once.")
    return found


def with_template_arguments(tokenizer: PreTrainedTokenizerBase, items: Iterable[str] | None) -> PreTrainedTokenizerBase:
    """Set variables at the top of the chat template, so that every use of it has them. A value is JSON, or a word."""
    for name, text in assignments(items).items():
        template = tokenizer.get_chat_template() if tokenizer.chat_template else ""
        if not name.isidentifier() or name not in template:
            raise InputError(f"The chat template has no variable {name!r}.")
        try:
            value = json.loads(text.lower() if text.lower() in ("true", "false") else text)
        except ValueError:
            value = text
        tokenizer.chat_template = f"{{%- set {name} = {value!r} %}}{template}"
    return tokenizer


def extension(
    max_length: int | None,
    method: str | None,
    params: Iterable[str] | None,
    config: PreTrainedConfig,
    stock: bool | None = None,
) -> dict[str, Any]:
    """Turn the flags into the arguments of `extend_context`. Without a `max_length` there are none.

    The default method is the best one without training for the model of `config`. If that method does not take the
    parameters, it is YaRN. `stock` says whether the result is saved as an export, and is None if it is not saved.
    """
    if max_length is None:
        if params or method:
            raise InputError("--method and --param say how to extend the model, so they need --max-length.")
        return {}
    try:
        values = {name: json.loads(value) for name, value in assignments(params).items()}
    except json.JSONDecodeError as error:
        raise InputError(f"A --param takes a number or a list of numbers, not {error.doc!r}.") from None
    check_sizes(values)
    if method is None:
        best = _best_method(config, stock)
        method = best if values.keys() <= set(method_parameters(best)) else "yarn"
    return values | {"max_length": max_length, "method": method}


def _best_method(config: PreTrainedConfig, stock: bool | None) -> str:
    """A model that is saved in a stock form will be served, so it gets a method that servers apply."""
    best = untrained_method(config, bool(stock))
    is_served = stock or (stock is not None and not features.supports(config, "layers"))
    if not is_served or not config.uses_rope or config.rope["rope_type"] == "longrope":  # servers read its own factors
        return best
    served = served_methods(config)
    return best if best in served else served[0]


def pick_device(name: str | None) -> torch.device:
    try:
        return torch.empty(0, device=name or torch.accelerator.current_accelerator(check_available=True)).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"Cannot use the device {name}: {str(error).splitlines()[0]}") from None


def dtype_for(dtype: str, device: torch.device) -> str:
    """The type to run a model in. A CPU is faster and more exact in float32 than in a checkpoint's half precision."""
    return "float32" if dtype == "auto" and device.type == "cpu" else dtype


def report(work: Callable[[], Shown | None], show: Callable[[Shown], object], as_json: bool) -> Shown | None:
    """Do the work, and print and return its result. On all ranks but the first there is none."""
    with contextlib.redirect_stdout(sys.stderr):  # Trainer logs to stdout
        result = work()
    if result is not None and as_json:
        print(json.dumps(json.loads(json.dumps(result), parse_constant=lambda _: None)))  # JSON has no Infinity
    elif result is not None:
        show(result)
    return result


def short(number: float, unit: str = "") -> str:
    power = min(len(f"{number:,.0f}".split(",")) - 1, 8)
    return f"{number / 1000**power:.3g} {' kMGTPEZY'[power].strip()}{unit}".strip() if number else "0"


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]], numbers: bool = True) -> None:
    table = Table(*header, title=title, box=box.SIMPLE_HEAD)
    for column in table.columns[1:] if numbers else []:
        column.justify = "right"
    for row in rows:
        table.add_row(*row)
    console = Console(markup=False, highlight=False, emoji=False)
    # A number that is cut short says nothing, so a table that needs more than the terminal's width gets it.
    needed = console.measure(table, options=console.options.update_width(1 << 16))
    console.width = max(console.width, needed.maximum if numbers else needed.minimum)
    console.print(table)
