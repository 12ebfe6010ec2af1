"""`hf-longctx extend`."""

from pathlib import Path
from typing import Annotated

import typer
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_longctx.checkpoints.exporting.rewrite import Rewritten, rewrite
from hf_longctx.checkpoints.load import from_checkpoint, read_config
from hf_longctx.cli import common
from hf_longctx.cli.convert import OutputArgument, show_saved
from hf_longctx.cli.evaluation import run as eval_run
from hf_longctx.data.corpus import long_documents
from hf_longctx.data.reading.sources import as_source
from hf_longctx.evaluation.longrope import search_longrope
from hf_longctx.evaluation.reports.files import REPORT
from hf_longctx.evaluation.saved_verdict import verdict_on
from hf_longctx.evaluation.verdict import MOST_ROWS, VerdictReport
from hf_longctx.hub.tokenizer import load_tokenizer
from hf_longctx.inference.reader import tokenizer_for
from hf_longctx.messages import InputError
from hf_longctx.outputs.whole import locked, write_json


class Judged(Rewritten):
    verdict: VerdictReport | None


def extend(
    model: common.ModelArgument,
    output: OutputArgument,
    max_length: Annotated[int, common.length_option("The context length to reach.", least=0)],
    method: common.MethodOption = None,
    param: common.ParamOption = None,
    stock: Annotated[bool, typer.Option("--stock", help="Save a plain transformers model.")] = False,
    search: Annotated[list[str] | None, typer.Option(help="For longrope: long text to search the factors on.")] = None,
    search_documents: Annotated[int, typer.Option(min=1, help="How many documents each trial reads.")] = 4,
    budget: Annotated[int, typer.Option(min=1, help="Trials of the search.")] = 64,
    verdict: Annotated[bool, typer.Option("--verdict", help="Measure whether the extension worked.")] = False,
    data: Annotated[list[str] | None, typer.Option(help="For the verdict: your text. May repeat.")] = None,
    questions: Annotated[list[str] | None, typer.Option(help="For the verdict: your questions. May repeat.")] = None,
    samples: Annotated[int, typer.Option(min=1, help="For the verdict: the most rows to read.")] = MOST_ROWS,
    skip: common.SkipFlag = False,
    seed: int = 0,
    device: common.DeviceOption = None,
    tokenizer: common.TokenizerOption = None,
    dtype: common.DtypeOption = "auto",
    as_json: common.JsonFlag = False,
) -> None:
    """Extend a model's context, without training.

    A search keeps its trials in OUTPUT.search.json, and goes on from there when the command is run again.
    If a verdict fails the model, it is saved all the same, and the exit status is 3.
    """
    if search and method != "longrope":
        raise InputError("--search needs --method longrope.")
    if (data or questions) and not verdict:
        raise InputError("--data and --questions need --verdict.")
    extension = common.extension(max_length, method, param, read_config(model)[1], stock)
    sources = [as_source(path).open() for path in search or []]
    place = common.pick_device(device)

    def find(loaded: PreTrainedModel, vocabulary: PreTrainedTokenizerBase) -> dict[str, object]:
        documents = long_documents(sources, vocabulary, max_length, search_documents, skip)
        options = {name: value for name, value in extension.items() if name != "method"}
        log = Path(f"{output.resolve()}.search.json")
        measured = from_checkpoint(loaded, copy=False, dtype=common.dtype_for(dtype, place), device_map=place)
        trials = search_longrope(measured, documents, budget=budget, seed=seed, log=log, **options)
        return {"long_factor": trials[0]["long_factor"]}

    def save() -> Rewritten:
        finder = find if search else None
        return rewrite(model, output, tokenizer=tokenizer, dtype=dtype, extension=extension, stock=stock, search=finder)

    def save_and_judge() -> Judged:
        vocabulary = load_tokenizer(tokenizer) if tokenizer else tokenizer_for(model)
        # These are read first, so that faulty input is refused before any saving.
        documents = eval_run.documents(data, vocabulary, skip) if data else []
        eval_run.questions(questions)
        saved, own = save(), questions or []
        with locked(output):
            found = verdict_on(
                output, model, vocabulary, documents, data or [], samples=samples, questions=own, device=place
            )
            write_json(output / REPORT, {"verdict": found})
        return {**saved, "verdict": found}

    if not verdict:
        common.report(save, show_saved, as_json)
        return
    judged = common.report(save_and_judge, _show, as_json)
    if judged and judged["verdict"] and judged["verdict"]["outcome"] == "failed":
        raise typer.Exit(eval_run.NOT_PASSED)


def _show(result: Judged) -> None:
    if result["verdict"]:
        eval_run.show(result["verdict"])
    show_saved(result)
