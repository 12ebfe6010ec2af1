"""`hf-longctx eval served`."""

from typing import Annotated

import typer

from hf_longctx.checkpoints.load import from_checkpoint, read_config
from hf_longctx.cli import common
from hf_longctx.cli.evaluation.run import NOT_PASSED
from hf_longctx.data.corpus import texts_of
from hf_longctx.data.reading.sources import REFERENCE_CORPUS, as_source
from hf_longctx.evaluation.retrieval import check_grid
from hf_longctx.evaluation.served.compare import TOLERANCE, ServedReport, compare_served
from hf_longctx.evaluation.served.probes import build_probes
from hf_longctx.evaluation.served.reference import Reference
from hf_longctx.evaluation.served.server import Server
from hf_longctx.hub.tokenizer import load_tokenizer
from hf_longctx.inference.reader import DEFAULT_LENGTH, tokenizer_for
from hf_longctx.messages import InputError
from hf_longctx.models.features import context_length


def served(
    model: common.ModelArgument,
    server: Annotated[str, typer.Option(metavar="URL", help="Such as http://127.0.0.1:8080/v1.", show_default=False)],
    served_name: Annotated[str | None, typer.Option(help="The server's name for it. Default: its only model.")] = None,
    api_key_env: Annotated[str | None, typer.Option(metavar="NAME", help="The variable that holds the key.")] = None,
    length: Annotated[int | None, common.length_option("Of the longest probe. Default: the model's.")] = None,
    chat: Annotated[bool | None, typer.Option(help="Ask through the chat template. Default: if there is one.")] = None,
    data: Annotated[list[str] | None, typer.Option(help=f"Your text. May repeat. Default: {REFERENCE_CORPUS}.")] = None,
    skip: common.SkipFlag = False,
    tolerance: Annotated[float, typer.Option(min=0, help="For rounded weights, in nats a token.")] = TOLERANCE,
    device: common.DeviceOption = None,
    tokenizer: common.TokenizerOption = None,
    dtype: common.DtypeOption = "auto",
    as_json: common.JsonFlag = False,
) -> None:
    """Check that a server runs this very model, up to its full length. Exits with status 3 if it does not."""
    vocabulary = load_tokenizer(tokenizer) if tokenizer else tokenizer_for(model)
    if chat and not vocabulary.chat_template:
        raise InputError("--chat needs a chat template, and this tokenizer has none.")
    longest = length or context_length(read_config(model)[1]) or DEFAULT_LENGTH
    check_grid([longest])
    place = common.pick_device(device)
    asked = Server(server, served_name, api_key_env, source=model)
    texts = [text for path in data or [REFERENCE_CORPUS] for text in texts_of(as_source(path).open(), skip)]
    probes = build_probes(vocabulary, texts, longest, bool(vocabulary.chat_template) if chat is None else chat)

    loaded = from_checkpoint(model, device_map=place, dtype=common.dtype_for(dtype, place))
    found = compare_served(Reference(loaded, vocabulary, probes), asked, tolerance)
    common.report(lambda: found, _show, as_json)
    if not found["same"]:
        raise typer.Exit(NOT_PASSED)


def _show(report: ServedReport) -> None:
    rows = [
        [f"{row['tokens']:,}", _cell(row["server_tokens"], ","), _cell(row["distance"], ".3f")]
        for row in report["rows"]
    ]
    common.print_table(report["served_name"], ["Our tokens", "The server's", "Distance in nats"], rows)
    print(report["sentence"])


def _cell(number: float | None, form: str) -> str:
    return "" if number is None else format(number, form)
