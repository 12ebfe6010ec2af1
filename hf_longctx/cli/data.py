"""`hf-longctx data inspect` and `synthesize`."""

import json
import math
import re
from pathlib import Path
from typing import Annotated, Literal

import typer

from hf_longctx.cli.common import (
    ColumnOption,
    JsonFlag,
    SkipFlag,
    assignments,
    dtype_for,
    length_option,
    pick_device,
    print_table,
    report,
    with_template_arguments,
)
from hf_longctx.data.corpus import LEFT_OUT, load_corpus
from hf_longctx.data.encode import Encoder
from hf_longctx.data.reading.sources import as_source
from hf_longctx.data.rows import Overflow, Strategy
from hf_longctx.data.summary import Summary, summarise
from hf_longctx.data.synthesis import samples as synthesis
from hf_longctx.data.synthesis.client import connect
from hf_longctx.data.synthesis.questions import Writer, WrittenQuestions, plan_contexts, write_questions
from hf_longctx.data.synthesis.writers import ServerWriter
from hf_longctx.hub.tokenizer import load_tokenizer
from hf_longctx.inference.reader import Reader, tokenizer_for
from hf_longctx.inference.writer import LocalWriter
from hf_longctx.messages import InputError, logger

SourceArgument = Annotated[str, typer.Argument(help="A file, a folder or a Hub data set.", show_default=False)]
Tokenizer = Annotated[str, typer.Option(help="A Hub id or a folder.", show_default=False)]
_MOST_SAMPLES = 10_000_000


def inspect(
    source: SourceArgument,
    tokenizer: Tokenizer,
    length: Annotated[int, length_option("Tokens per packed row.")] = 16384,
    overflow: Annotated[Overflow, typer.Option(help="For a document longer than a row.")] = "split_texts",
    packing: Strategy = "best_fit",
    cut_answers: Annotated[bool, typer.Option("--cut-answers", help="Cut a long chat anywhere.")] = False,
    objective: Annotated[Literal["sft", "pretrain"], typer.Option(help="Of a pair, the chosen side is shown.")] = "sft",
    column: ColumnOption = None,
    skip: SkipFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Show the data's shape, its lengths, how full the rows will be, and what is supervised."""

    def work() -> Summary:
        opened, vocabulary = as_source(source, assignments(column)).open(), load_tokenizer(tokenizer)
        corpus = load_corpus(opened, vocabulary, objective, skip)
        return summarise(corpus, vocabulary, length, overflow=overflow, strategy=packing, cut_answers=cut_answers)

    report(work, _show_summary, as_json)


def synthesize(
    source: SourceArgument,
    target: Annotated[Path | None, typer.Argument(help="The answers to SOURCE, line by line.")] = None,
    *,
    tokenizer: Tokenizer,
    output: Annotated[Path, typer.Option(help="A new JSONL file.", show_default=False)],
    length: Annotated[int, length_option("The most tokens in a sample.")] = 16384,
    form: Annotated[synthesis.Form, typer.Option(help="The first two take pairs, the others text.")] = "batch",
    instruction: Annotated[str | None, typer.Option(help="Opens each sample, or is told to the writer.")] = None,
    document_ids: Annotated[Path | None, typer.Option(help="An id per line: a document's lines stay together.")] = None,
    count: Annotated[int | None, typer.Option(min=1, help="Samples. Default: one pass, or 8 questions a text.")] = None,
    seed: int = 0,
    writer: Annotated[str | None, typer.Option(help="The chat model that writes the questions.")] = None,
    server: Annotated[str | None, typer.Option(metavar="URL", help="The writer's server. Default: run here.")] = None,
    api_key_env: Annotated[str | None, typer.Option(metavar="NAME", help="The variable with the server's key.")] = None,
    request_arg: Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="Sent to the server.")] = None,
    workers: Annotated[int, typer.Option(min=1, max=256, help="Requests to the server at a time.")] = 1,
    held_out: Annotated[Path | None, typer.Option(help="A new file for the questions on a fifth of the texts.")] = None,
    column: ColumnOption = None,
    skip: SkipFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Make long chats from short pairs, plant facts in documents, or have a model write questions about them."""
    if (document_ids and not target) or (target and form in ("retrieval", "questions")):
        raise InputError(
            "--document-ids goes with two aligned files, and --form retrieval or questions with one source of text."
        )
    if (form == "questions") != bool(writer) or (not writer and (held_out or server is not None)):
        raise InputError("--form questions needs a --writer, and --writer, --server and --held-out need that form.")
    if server is None and (api_key_env or request_arg or workers > 1):
        raise InputError("--api-key-env, --request-arg and --workers need a --server.")
    if held_out and held_out.resolve() == output.resolve():
        raise InputError("--output and --held-out must be two files.")
    if count and count > _MOST_SAMPLES:
        raise InputError(f"--count must be at most {_MOST_SAMPLES:,}, not {count:,}.")

    with synthesis.reserved(*filter(None, (output, held_out))):
        opened, encoder = as_source(source, assignments(column)).open(), Encoder(load_tokenizer(tokenizer))
        if writer:
            contexts = plan_contexts(opened, encoder, length, count, held_out is not None, seed, skip)
            journal = output.with_name(f"{output.name}.replies")
            model = _open_writer(writer, server, api_key_env, journal, request_arg, workers)
            logger.info(f"The replies are saved in {journal} as they come. The same command goes on from there.")
            arguments = contexts, model, encoder, length, output, held_out, instruction
            report(lambda: write_questions(*arguments), _show_questions, as_json)
            return
        if form == "retrieval":
            passes = synthesis.from_documents(opened, encoder, length, instruction, seed, skip)
        elif target:
            groups = synthesis.aligned_pairs(Path(source), target, document_ids)
            passes = synthesis.from_pairs(groups, encoder, length, form, instruction, seed)
        else:
            passes = synthesis.from_pairs(
                synthesis.recorded_pairs(opened, skip), encoder, length, form, instruction, seed
            )
        report(lambda: synthesis.write_samples(passes, count, output), _show_written, as_json)


def _open_writer(
    name: str, server: str | None, api_key_env: str | None, journal: Path, fields: list[str] | None, workers: int
) -> Writer:
    if server is not None:
        values = {key: _json_or_word(text) for key, text in assignments(fields).items()}
        return ServerWriter(connect(server, api_key_env), name, journal, values, workers)
    tokenizer, place = tokenizer_for(name), pick_device(None)
    if not tokenizer.chat_template:
        raise InputError(f"The writer must be a chat model, but {name} has no chat template.")
    if "enable_thinking" in tokenizer.get_chat_template():  # its reasoning would use up the reply's tokens
        with_template_arguments(tokenizer, ["enable_thinking=false"])
    dtype = dtype_for("auto", place)
    return LocalWriter(Reader.load(name, tokenizer=tokenizer, journal=journal, device_map=place, dtype=dtype))


def _json_or_word(text: str) -> object:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _show_written(result: synthesis.Written) -> None:
    print("Wrote {samples:,} samples of {shortest:,} to {longest:,} tokens to {output}".format(**result))


def _show_questions(result: WrittenQuestions) -> None:
    _show_written(result)
    if result["held_out"]:
        _show_written(result["held_out"])
    print("Kinds:", ", ".join(f"{count:,} {kind}" for kind, count in result["kinds"].items()))
    print("A model wrote these questions, and some will be wrong. Read a few before you rely on them.")


def _show_summary(result: Summary) -> None:
    print("Shape:", ", ".join(f"{name} ({count:,} records)" for name, count in result["shapes"].items()))
    for cause, count in result["left_out"].items():
        if count:
            print(f"Left out: {count:,} records that {LEFT_OUT[cause]}")
    for fault in result["faults"]:
        print(f"  {_without_terminal_codes(fault)}")
    print("{documents:,} documents, {tokens:,} tokens, {supervised_tokens:,} of them supervised".format(**result))
    print("{rows:,} rows of {row_length:,} tokens, {fill:.1%} full".format(**result))
    print("{too_long:,} documents are longer than a row; {dropped_tokens:,} tokens are dropped\n".format(**result))
    bins, most = result["histogram"], max(row["documents"] for row in result["histogram"])
    bars = [[f"≤ {b['up_to']:,}", f"{b['documents']:,}", "█" * math.ceil(40 * b["documents"] / most)] for b in bins]
    print_table("Lengths", ["tokens", "documents", ""], bars, numbers=False)
    sample = "".join(f"⟦{run['text']}⟧" if run["supervised"] else run["text"] for run in result["sample"])
    print("The first document, with supervised tokens in ⟦ ⟧:\n")
    print(_without_terminal_codes(sample))


def _without_terminal_codes(text: str) -> str:
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text)
