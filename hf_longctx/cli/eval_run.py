"""What the commands that measure a model share: its options, the run's folder, and the table."""

import functools
import hashlib
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from hf_longctx.checkpoints.load import read_config
from hf_longctx.cli import common
from hf_longctx.cli.common import Report
from hf_longctx.data.corpus import load_corpus
from hf_longctx.data.sources import as_source
from hf_longctx.evaluation import reports
from hf_longctx.evaluation.reader import Reader, tokenizer_for
from hf_longctx.evaluation.tables import table
from hf_longctx.hub.tokenizer import load_tokenizer
from hf_longctx.messages import InputError, logger
from hf_longctx.models.extension import extend_context


@dataclass
class EvalRun:
    model: Annotated[
        str, typer.Argument(help="A Hub id or a folder: any causal model, or an adapter.", show_default=False)
    ]
    output: Annotated[Path | None, typer.Option(help="A folder for the results. Default: one in runs/eval.")] = None
    name: Annotated[str | None, typer.Option(help="Of the model, in tables and plots.")] = None
    max_length: Annotated[int | None, typer.Option(help="Extend the context to this first.")] = None
    method: common.MethodOption = "yarn"
    param: common.ParamOption = None
    chat: Annotated[bool | None, typer.Option(help="Ask through the chat template. Default: if there is one.")] = None
    template_arg: common.TemplateArgOption = None
    revision: Annotated[str | None, typer.Option(help="A branch, a tag or a commit on the Hub.")] = None
    trust_remote_code: Annotated[bool, typer.Option("--trust-remote-code", help="Run the model's own code.")] = False
    device: common.DeviceOption = None
    tokenizer: common.TokenizerOption = None
    dtype: common.DtypeOption = "auto"
    as_json: common.JsonFlag = False

    @property
    def folder(self) -> Path:
        return Path(str(self.output))

    @functools.cached_property
    def vocabulary(self) -> Any:
        found = load_tokenizer(self.tokenizer) if self.tokenizer else tokenizer_for(self.model, self.revision)
        return common.with_template_arguments(found, self.template_arg)

    def load(self) -> Reader:
        if not self.max_length and (self.param or self.method != "yarn"):
            raise InputError("--method and --param need --max-length.")
        extension = common.extension(self.max_length, self.method, self.param) if self.max_length else None
        if extension:
            extend_context(read_config(self.model, {"revision": self.revision})[1], **extension)
        place = common.pick_device(self.device)
        options = {name: getattr(self, name) for name in ("chat", "name", "revision", "trust_remote_code")}
        # Most CPUs are faster in float32 than in the checkpoint's half precision.
        options["dtype"] = "float32" if self.dtype == "auto" and place.type == "cpu" else self.dtype
        journal = self.folder / reports.JOURNAL
        reader = Reader.load(
            self.model, tokenizer=self.vocabulary, extension=extension, journal=journal, device_map=place, **options
        )
        logger.info(f"Results are saved in {self.folder} as they come. The same command goes on from there.")
        return reader


def measuring(measure: Callable[..., Report]) -> Callable[..., None]:
    """Makes a command of a function that takes an `EvalRun` and options of its own, and returns a report."""
    model, *shared = inspect.signature(EvalRun).parameters.values()
    own = list(inspect.signature(measure).parameters.values())[1:]

    def command(**given: Any) -> None:
        run = EvalRun(**{parameter.name: given[parameter.name] for parameter in (model, *shared)})
        # Unset, this option is left out, so that folders that were named without it are found again.
        settings = {key: value for key, value in given.items() if key != "template_arg" or value} | {"as_json": None}
        digest = hashlib.sha256(repr(sorted(settings.items())).encode()).hexdigest()
        name = f"{Path(run.model).resolve().name}-{measure.__name__}-{digest[:8]}"
        run.output = run.output or Path("runs", "eval", name)
        reports.check_run_folder(run.folder)
        options = {parameter.name: given[parameter.name] for parameter in own}
        common.report(lambda: reports.save_report(measure(run, **options), run.folder), show, run.as_json)

    parameters = [model, *own, *shared]
    command.__name__, command.__doc__ = measure.__name__, measure.__doc__
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return command


def show(*results: Report) -> None:
    title, header, rows, notes = table(results)
    common.print_table(title, header, rows)
    for note in notes:
        print(note)


def documents(paths: list[str], tokenizer: Any, columns: list[str] | None = None, limit: int | None = None) -> Any:
    """The documents of all the sources as one data set, with at most `limit` from each."""
    import datasets

    sources = [as_source(path, common.assignments(columns)).open() for path in paths]
    parts = [load_corpus(source, tokenizer, "sft", skip=False).documents for source in sources]
    return datasets.concatenate_datasets([part.take(min(limit or len(part), len(part))) for part in parts])


def items(text: str) -> list[str]:
    return re.findall(r"[^\s,;]+", text)


def lengths(text: str) -> list[int]:
    """A k is 1,024."""
    found = [re.fullmatch(r"([1-9][\d_]{0,20})([km]?)", item.lower()) for item in items(text)]
    if not all(found):
        raise InputError(f"--lengths takes numbers of tokens, such as 4096,8k,16k, not {text!r}.")
    return [int(match[1].replace("_", "")) * {"": 1, "k": 1 << 10, "m": 1 << 20}[match[2]] for match in found if match]


def depths(text: str) -> list[float]:
    try:
        return [float(item.removesuffix("%")) / (100 if item.endswith("%") else 1) for item in items(text)]
    except ValueError:
        raise InputError(f"--depths takes numbers, such as 0,0.5,1, not {text!r}.") from None
