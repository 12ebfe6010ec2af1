"""The options, the run's folder and the output that all commands which measure a model share."""

import functools
import hashlib
import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from transformers import PreTrainedTokenizerBase

from hf_longctx.checkpoints.load import read_config
from hf_longctx.cli import common
from hf_longctx.data.corpus import load_corpus
from hf_longctx.data.reading.sources import as_source
from hf_longctx.evaluation.quiz.items import Item, load_questions
from hf_longctx.evaluation.quiz.texts import STAND_IN
from hf_longctx.evaluation.reports import files as reports
from hf_longctx.evaluation.retrieval import check_grid
from hf_longctx.hub.tokenizer import load_tokenizer
from hf_longctx.inference.reader import Reader, Report, tokenizer_for
from hf_longctx.messages import InputError, logger
from hf_longctx.models import features
from hf_longctx.models.extension import extend_context
from hf_longctx.outputs.whole import locked
from hf_longctx.training.settings.lengths import read_length

if TYPE_CHECKING:
    from datasets import Dataset

NOT_PASSED = 3  # the exit status of a model that is found wanting. An error gives 1, and a wrong use of flags 2.
TunedArgument = Annotated[str, typer.Argument(help="The model that was made from it.", show_default=False)]
TextOption = Annotated[
    list[str] | None, typer.Option(help="Your text. May repeat. Default: one that no recipe trains on.")
]
QuestionsOption = Annotated[
    list[str] | None, typer.Option(help="Your own questions, as records or in SQuAD's layout. May repeat.")
]


@dataclass
class EvalRun:
    model: Annotated[str, typer.Argument(help="Any causal model or adapter: a Hub id or a folder.", show_default=False)]
    output: Annotated[Path | None, typer.Option(help="A folder for the results. Default: one in runs/eval.")] = None
    name: Annotated[str | None, typer.Option(help="Of the model, in tables and plots.")] = None
    max_length: Annotated[int | None, common.length_option("Extend the context to this first.", least=0)] = None
    method: common.MethodOption = None
    param: common.ParamOption = None
    chat: Annotated[bool | None, typer.Option(help="Ask through the chat template. Default: if there is one.")] = None
    template_arg: common.TemplateArgOption = None
    revision: Annotated[str | None, typer.Option(help="A branch, a tag or a commit on the Hub.")] = None
    trust_remote_code: Annotated[bool, typer.Option("--trust-remote-code", help="Run the model's own code.")] = False
    device: common.DeviceOption = None
    tokenizer: common.TokenizerOption = None
    dtype: common.DtypeOption = "auto"
    as_json: common.JsonFlag = False
    folder: Path = field(init=False)
    predictions: Path = field(init=False)  # a temporary folder, whose files are saved with the report
    exit_status: int = field(init=False, default=0)  # of the command, once its report is saved and shown

    @functools.cached_property
    def vocabulary(self) -> PreTrainedTokenizerBase:
        found = load_tokenizer(self.tokenizer) if self.tokenizer else tokenizer_for(self.model, self.revision)
        return common.with_template_arguments(found, self.template_arg)

    def check(self) -> dict[str, Any] | None:
        """Refuse a missing tokenizer or a bad extension without loading weights, and return the extension."""
        config = read_config(self.model, {"revision": self.revision})[1] if self.max_length else None
        if extension := common.extension(self.max_length or None, self.method, self.param, config) or None:
            extend_context(config, **extension)
        _ = self.vocabulary
        return extension

    def context_length(self) -> int:
        """The length that the model states, once it is extended."""
        stated = self.max_length or features.context_length(read_config(self.model, {"revision": self.revision})[1])
        if stated is None:
            raise InputError(f"{self.model} states no context length. Measure it with eval recall --lengths.")
        return stated

    def attended_length(self) -> int:
        """How far back the model can look as it comes. Windows in all layers make that less than it states."""
        config = read_config(self.model, {"revision": self.revision})[1].get_text_config()
        return config.attended_length if getattr(config, "window_limit", None) else self.context_length()

    def paired_with(self, tuned: str) -> tuple["EvalRun", "EvalRun"]:
        """The runs of this model as the original, and of a tuned one, which takes the extension and the name."""
        first = replace(self, max_length=None, method=None, param=None, name=None)
        second = replace(self, model=tuned, revision=None)
        first.folder = second.folder = self.folder
        second.check()  # before the original answers anything
        return first, second

    def load(self) -> Reader:
        extension = self.check()
        place = common.pick_device(self.device)
        options: dict[str, Any] = {"device_map": place, "journal": self.folder / reports.JOURNAL}
        options |= {name: getattr(self, name) for name in ("chat", "name", "revision", "trust_remote_code")}
        options["dtype"] = common.dtype_for(self.dtype, place)
        return Reader.load(self.model, tokenizer=self.vocabulary, extension=extension, **options)


def measuring(measure: Callable[..., Report], display: Callable[..., None] | None = None) -> Callable[..., None]:
    """Make a command of a function that takes an `EvalRun` and options of its own, and returns a report."""

    @functools.wraps(measure)
    def command(run: EvalRun, **options: object) -> None:
        settings = vars(run) | options
        digest = hashlib.sha256(repr(sorted((settings | {"as_json": None}).items())).encode()).hexdigest()
        run.folder = run.output or Path(
            "runs", "eval", f"{Path(run.model).resolve().name}-{measure.__name__}-{digest[:8]}"
        )
        with locked(run.folder), tempfile.TemporaryDirectory() as scratch:
            reports.check_run_folder(run.folder)
            logger.info(f"Results are saved in {run.folder} as they come. The same command goes on from there.")
            run.predictions = Path(scratch, "predictions")
            save = functools.partial(reports.save_report, folder=run.folder, predictions=run.predictions)
            common.report(lambda: save(measure(run, **options)), display or show, run.as_json)
        if run.exit_status:
            raise typer.Exit(run.exit_status)

    return common.with_options(EvalRun)(command)


def show(*results: Report) -> None:
    """Print reports of one kind. A single verdict begins with its sentence."""
    table = reports.table(results)
    if len(results) == 1 and results[0]["kind"] == "verdict":
        print(results[0].get("sentence"), end="\n\n")
    common.print_table(table.title, table.header, table.rows)
    for note in table.notes:
        print(note)


def documents(
    paths: list[str],
    tokenizer: PreTrainedTokenizerBase,
    skip: bool,
    columns: list[str] | None = None,
    limit: int | None = None,
) -> "Dataset":
    """Read the documents of all the sources into one data set, with at most `limit` from each."""
    import datasets

    sources = [as_source(path, common.assignments(columns)).open() for path in paths]
    parts = [load_corpus(source, tokenizer, "sft", skip).documents for source in sources]
    parts = [part.take(min(limit or len(part), len(part))) for part in parts]
    return datasets.concatenate_datasets(parts).with_format("numpy")  # as lists, a token would take 80 bytes


def questions(paths: list[str] | None, columns: list[str] | None = None, limit: int | None = None) -> list[Item]:
    return [item for path in paths or [] for item in load_questions(path, common.assignments(columns))[:limit]]


def data_names(data: list[str] | None, questions: list[str] | None) -> list[str]:
    """What a report says that it read."""
    return [*(data or [STAND_IN]), *(questions or [])]


def items(text: str) -> list[str]:
    return re.findall(r"[^\s,;]+", text)


def lengths(text: str, run: EvalRun) -> list[int]:
    sizes = [read_length(item, run.model, run.revision) for item in items(text)]
    check_grid(sizes)
    return sizes


def depths(text: str) -> list[float]:
    try:
        return [float(item.removesuffix("%")) / (100 if item.endswith("%") else 1) for item in items(text)]
    except ValueError:
        raise InputError(f"--depths takes numbers, such as 0,0.5,1, not {text!r}.") from None
