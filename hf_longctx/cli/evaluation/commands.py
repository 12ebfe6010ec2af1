"""`hf-longctx eval`."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from hf_longctx import evaluation
from hf_longctx.checkpoints.any_model import revision_of
from hf_longctx.checkpoints.load import read_config
from hf_longctx.cli import common
from hf_longctx.cli.common import JsonFlag, ModelArgument
from hf_longctx.cli.evaluation import run as eval_run
from hf_longctx.cli.evaluation.qa import qa, show_qa
from hf_longctx.cli.evaluation.run import NOT_PASSED, EvalRun, measuring, show
from hf_longctx.cli.evaluation.served import served
from hf_longctx.data.corpus import texts_of
from hf_longctx.data.reading.sources import as_source
from hf_longctx.evaluation.decay import rope_decay
from hf_longctx.evaluation.longbench import records
from hf_longctx.evaluation.longbench.run import check_run
from hf_longctx.evaluation.quiz.items import FIELDS, Item
from hf_longctx.evaluation.reports import files as reports
from hf_longctx.evaluation.reports import plots
from hf_longctx.evaluation.retrieval import THRESHOLD, check_grid, task_names
from hf_longctx.evaluation.tasks.ruler import TASKS
from hf_longctx.evaluation.verdict import MOST_ROWS
from hf_longctx.inference import baselines
from hf_longctx.inference.losses import Document
from hf_longctx.inference.reader import Report
from hf_longctx.messages import InputError
from hf_longctx.models.extension import make_plan
from hf_longctx.outputs.whole import locked


def perplexity(
    run: EvalRun,
    data: Annotated[list[str], typer.Option(help="A file, folder or Hub data set. May repeat.", show_default=False)],
    length: Annotated[
        int | None, common.length_option("Tokens read of a document. Default: the model's.", least=2)
    ] = None,
    short_length: Annotated[
        int, common.length_option("Also read the text in pieces this long; 0 for not.", least=0)
    ] = 1024,
    limit: Annotated[int | None, typer.Option(min=1, help="Documents of each source. Default: all.")] = None,
    column: common.ColumnOption = None,
    skip: common.SkipFlag = False,
) -> Report:
    """Measure perplexity by position on your documents."""
    documents = eval_run.documents(data, run.vocabulary, skip, column, limit)
    return evaluation.measure_perplexity(run.load(), documents, length=length, short_length=short_length, data=data)


def recall(
    run: EvalRun,
    data: eval_run.TextOption = None,
    questions: eval_run.QuestionsOption = None,
    lengths: Annotated[str, typer.Option(help="Such as 2048,8k. Default: the model's.")] = "",
    samples: Annotated[int, typer.Option(min=1, help="Rows of each length.")] = 4,
    seed: int = 0,
    column: common.ColumnOption = None,
    skip: common.SkipFlag = False,
) -> Report:
    """Measure how well a model answers about what lies far back, by kind of task."""
    sizes = eval_run.lengths(lengths, run)
    documents, items = _text_and_questions(run, data, questions, column, skip)
    measure = partial(evaluation.measure_recall, questions=items, lengths=sizes, samples=samples, seed=seed)
    return measure(run.load(), documents, data=eval_run.data_names(data, questions))


def verdict(
    run: EvalRun,
    tuned: eval_run.TunedArgument,
    data: eval_run.TextOption = None,
    questions: eval_run.QuestionsOption = None,
    samples: Annotated[int, typer.Option(min=1, help="The most rows to read.")] = MOST_ROWS,
    read_all: Annotated[bool, typer.Option("--read-all", help="Read them all, even if the outcome is clear.")] = False,
    seed: int = 0,
    column: common.ColumnOption = None,
    skip: common.SkipFlag = False,
) -> Report:
    """Say whether an extension worked. If it failed, the exit status is 3.

    --max-length, --method, --param and --name apply to the tuned model, and --revision to the original.
    """
    documents, items = _text_and_questions(run, data, questions, column, skip)
    first, second = run.paired_with(tuned)
    first.name = "original"
    if first.vocabulary.get_vocab() != second.vocabulary.get_vocab():
        raise InputError("The two models have different tokenizers. If one serves both, name it with --tokenizer.")
    measure = partial(evaluation.measure_verdict, questions=items, samples=samples, read_all=read_all, seed=seed)
    lengths = first.attended_length(), second.context_length()
    report = measure(first.load, second.load, documents, lengths, data=eval_run.data_names(data, questions))
    run.exit_status = NOT_PASSED if report["outcome"] == "failed" else 0
    return report


def _text_and_questions(
    run: EvalRun, data: list[str] | None, questions: list[str] | None, columns: list[str] | None, skip: bool
) -> tuple[Iterable[Document] | None, list[Item]]:
    """A --column applies to the questions if it names one of their fields, and else to the text."""
    own = [column for column in columns or [] if questions and column.partition("=")[0] in FIELDS]
    others = [column for column in columns or [] if column not in own]
    documents = eval_run.documents(data, run.vocabulary, skip, others) if data else None
    return documents, eval_run.questions(questions, own)


def retrieval(
    run: EvalRun,
    lengths: Annotated[str, typer.Option(help="Such as 4096,8k,16k. Default: halving from the model's.")] = "",
    depths: Annotated[str, typer.Option(help="From 0, the beginning, to 1.")] = "0,0.25,0.5,0.75,1",
    tasks: Annotated[str, typer.Option(help=f"Any of {', '.join(TASKS)}; or ruler.")] = "passkey",
    samples: Annotated[int, typer.Option(min=1, help="For each task, length and depth.")] = 4,
    data: Annotated[list[str] | None, typer.Option(help="Your text, to hide the needles in. May repeat.")] = None,
    threshold: Annotated[float, typer.Option(min=0, max=100, help="The score of an effective length.")] = THRESHOLD,
    seed: int = 0,
    column: common.ColumnOption = None,
    skip: common.SkipFlag = False,
) -> Report:
    """Run the passkey task and RULER's generated tasks, over lengths and depths."""
    sizes, places, names = eval_run.lengths(lengths, run), eval_run.depths(depths), task_names(eval_run.items(tasks))
    check_grid(sizes, samples, places)
    sources = [as_source(path, common.assignments(column)).open() for path in data or []]
    texts = [text for source in sources for text in texts_of(source, skip)]
    measure = partial(evaluation.measure_retrieval, lengths=sizes, depths=places, tasks=names, samples=samples)
    return measure(run.load(), texts=texts, threshold=threshold, seed=seed, data=data)


def longbench(
    run: EvalRun,
    data: Annotated[str, typer.Option(help="A folder, a task's file, data.zip or a Hub data set.")] = records.HUB_DATA,
    tasks: Annotated[str, typer.Option(help="Names, or plamo for its ten. Default: all in the data.")] = "",
    strategies: Annotated[str, typer.Option(help=f"Any of {', '.join(baselines.STRATEGIES)}.")] = "truncate",
    window: Annotated[int | None, common.length_option("Tokens seen at a time. Default: the model's.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Records of each task. Default: all.")] = None,
    exclude: Annotated[Path | None, typer.Option(help="A file with the _id of each record to leave out.")] = None,
    prompts: Annotated[Path | None, typer.Option(help="LongBench's dataset2prompt.json, in place of ours.")] = None,
) -> Report:
    """Run LongBench, on whole texts or with strategies for a short context."""
    given, ids = records.read_prompts(prompts) if prompts else None, records.read_ids(exclude) if exclude else ()
    found = evaluation.load_longbench(data, eval_run.items(tasks), exclude=ids, limit=limit)
    measure = partial(evaluation.measure_longbench, strategies=check_run(found, eval_run.items(strategies)))
    report = measure(run.load(), found, window=window, prompts=given, predictions=run.predictions, data=data)
    report |= {"limit": limit, "excluded": sorted(ids)}
    return report


def score(
    folder: Annotated[Path, typer.Argument(help="With a JSONL file for each task.", show_default=False)],
    as_json: JsonFlag = False,
) -> None:
    """Score LongBench predictions from any tool."""
    common.report(lambda: evaluation.score_predictions(folder), show, as_json)


def compare(
    runs: Annotated[list[Path], typer.Argument(help="Reports, or folders of runs or of models.", show_default=False)],
    plot: Annotated[Path | None, typer.Option(help="A new .png, .svg or .pdf file.")] = None,
    card: Annotated[Path | None, typer.Option(help="The folder of one of the models: add this to its card.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show reports side by side, or put them in a model card."""
    found = reports.read_reports(runs)
    if plot and len(found) > 1:
        raise InputError(f"One plot shows one kind of report, and these are {' and '.join(found)}.")
    with _new_file(plot) if plot else contextlib.nullcontext():
        if card:
            with locked(card):
                reports.add_matching(card, found, revision_of(str(card)))
        if plot:
            (group,) = found.values()
            reports.plot(group, plot)
    common.report(lambda: found, _show_each, as_json)


def decay(
    model: ModelArgument,
    max_length: Annotated[int, common.length_option("The context length to reach.", least=0)],
    method: Annotated[list[str] | None, typer.Option(help="Repeat for each. Default: abf, linear and yarn.")] = None,
    output: Annotated[Path, typer.Option(help="A new .png, .svg or .pdf file.")] = Path("decay.png"),
) -> None:
    """Plot how RoPE makes a score fall with distance, under each method. Needs only the model's config."""
    with _new_file(output):
        check_grid([max_length])
        config = read_config(model)[1]
        curves = rope_decay(config, max_length, method or ["abf", "linear", "yarn"])
        plots.plot_decay(curves, make_plan(config, max_length).length, output)
    print(f"Saved {output}")


COMMANDS: list[Callable[..., None]] = [
    measuring(recall),
    measuring(verdict),
    measuring(perplexity),
    measuring(retrieval),
    measuring(longbench),
    measuring(qa, show_qa),
    served,
    score,
    compare,
    decay,
]


def _show_each(found: dict[str, list[Report]]) -> None:
    for group in found.values():
        show(*group)


@contextlib.contextmanager
def _new_file(path: Path) -> Iterator[None]:
    """Lock a file that the block writes, and refuse one that exists."""
    with locked(path):
        if path.exists():
            raise InputError(f"{path} exists already. Choose another file; nothing was changed.")
        yield
