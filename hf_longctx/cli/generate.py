"""`hf-longctx generate` and `chat`."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer
from transformers import set_seed
from transformers.utils import ModelOutput

from hf_longctx.checkpoints.load import from_checkpoint, read_config
from hf_longctx.cli import common
from hf_longctx.data.encode import Encoder
from hf_longctx.data.reading.sources import as_source
from hf_longctx.hub.tokenizer import load_tokenizer
from hf_longctx.inference.answer import Exchange, check_fits, check_text, question_prompt
from hf_longctx.inference.baselines import STRATEGIES
from hf_longctx.inference.open_text import CHAT_ROOM, LEAST_ROOM, OpenText, Reply
from hf_longctx.inference.reader import tokenizer_for
from hf_longctx.messages import InputError, check_known, logger, progress
from hf_longctx.models.extension import extend_context

_ROOM = f"Default: {LEAST_ROOM}, and in a chat template as many as fit, up to {CHAT_ROOM}."
_UNSETTLED = 24  # characters


@dataclass
class Asking:
    """The options of both commands."""

    model: common.ModelArgument
    file: Annotated[list[Path] | None, typer.Option(help="A file, folder, pattern or repo:FOLDER. May repeat.")] = None
    skip_bad_rows: common.SkipFlag = False
    max_new_tokens: Annotated[int | None, typer.Option(min=1, help=_ROOM)] = None
    chunk_size: Annotated[int, common.length_option("Tokens of the prompt read at a time.")] = 2048
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy.")] = 0
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1)] = 0
    chat: Annotated[bool | None, typer.Option(help="Use the chat template. Default: for a question, if any.")] = None
    template_arg: common.TemplateArgOption = None
    strategy: Annotated[str, typer.Option(help=f"If the text does not fit: {', '.join(STRATEGIES)}.")] = "whole"
    max_length: Annotated[int | None, common.length_option("Extend the context to this first.", least=0)] = None
    method: common.MethodOption = None
    param: common.ParamOption = None
    device: common.DeviceOption = None
    tokenizer: common.TokenizerOption = None
    dtype: common.DtypeOption = "auto"
    as_json: common.JsonFlag = False

    def open(self, questions: list[str], keep: bool) -> OpenText:
        """Read the files, refuse any of the questions that does not fit, and only then load the model."""
        check_known("strategy", [self.strategy], STRATEGIES)
        place, config = common.pick_device(self.device), read_config(self.model)[1]
        if extension := common.extension(self.max_length or None, self.method, self.param, config):
            extend_context(config, **extension)
        tokenizer = load_tokenizer(self.tokenizer) if self.tokenizer else tokenizer_for(self.model)
        common.with_template_arguments(tokenizer, self.template_arg)
        text = "\n\n".join(as_source(path).whole_text(skip=self.skip_bad_rows) for path in self.file or [])
        chat = self.chat if all(questions) else bool(self.chat)
        if self.strategy == "whole":
            encoder = Encoder(tokenizer)
            check_text(config, encoder, text)
            longest = max(len(question_prompt(encoder, text, question, chat)) for question in questions)
            check_fits(config, longest + (self.max_new_tokens or LEAST_ROOM))

        loaded = from_checkpoint(self.model, dtype=common.dtype_for(self.dtype, place), device_map=place)
        if extension:
            extend_context(loaded, **extension)
        return OpenText(
            loaded, tokenizer, text, chat=chat, strategy=self.strategy, chunk_size=self.chunk_size, keep=keep
        )

    def ask(self, opened: OpenText, question: str, earlier: list[Exchange]) -> Reply:
        """Answer a question. Without --json, print the answer as it is written."""
        set_seed(self.seed)  # so that each question gets the answer that it would get alone
        display = _Display(prints=not self.as_json)
        with display.bar, opened.model.base_model.register_forward_hook(display.count):
            reply = opened.ask(
                question,
                earlier=earlier,
                max_new_tokens=self.max_new_tokens,
                temperature=self.temperature,
                watch=display.show,
            )
        display.finish(reply["answer"])
        if reply["cut_off"] and question and not _is_unanswered(reply):
            logger.warning(f"The answer was cut off after {reply['new_tokens']:,} tokens. Raise --max-new-tokens.")
        return reply


@common.with_options(Asking)
def generate(
    asking: Asking,
    question: Annotated[list[str] | None, typer.Option(help="May repeat. Without one, the text is continued.")] = None,
) -> None:
    """Answer questions about long files, which are read only once."""
    questions = question or [""]
    if len(questions) > 1 and not all(map(str.strip, questions)):
        raise InputError("One of the questions is empty.")
    opened, replies = asking.open(questions, keep=len(questions) > 1), []
    for asked in questions:
        if len(questions) > 1 and not asking.as_json:
            print(f"> {asked}")
        replies.append(asking.ask(opened, asked, []))
    common.report(lambda: {"answers": replies}, lambda _: None, asking.as_json)
    for reply in replies:  # last, so that the other answers are not lost
        _check_answered(reply)


@common.with_options(Asking)
def chat(asking: Asking) -> None:
    """Talk about long files, which are read only once. Each line of the input is a question."""
    opened, replies, earlier = asking.open(["?"], keep=True), list[Reply](), list[Exchange]()
    logger.info("Ask a question. /new forgets the earlier questions, and /quit or Ctrl-D ends the chat.")
    for line in _typed_lines():
        if line == "/quit":
            break
        if line == "/new":
            earlier.clear()
            continue
        try:
            replies.append(asking.ask(opened, line, earlier))
            _check_answered(replies[-1])
        except InputError as error:  # the text has been read, and another question may fit
            logger.warning(error)
            continue
        earlier.append((line, replies[-1]["answer"]))
    common.report(lambda: {"answers": replies}, lambda _: None, asking.as_json)


def _is_unanswered(reply: Reply) -> bool:
    return reply["cut_off"] and bool(reply["question"]) and not reply["answer"]


def _check_answered(reply: Reply) -> None:
    if _is_unanswered(reply):
        raise InputError(
            f"The model had not begun to answer {reply['question']!r} after {reply['new_tokens']:,} tokens. Raise "
            "--max-new-tokens, or turn its reasoning off, as with --template-arg enable_thinking=false."
        )


def _typed_lines() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.strip()


class _Display:
    """Counts the tokens that the model reads or reasons with, and then prints the answer as it is written."""

    def __init__(self, prints: bool) -> None:
        self.bar = progress(description="Reading", unit=" tokens", leave=False, delay=2)
        self.prints = prints
        self.printed = ""

    def count(self, _: object, __: object, output: ModelOutput) -> None:
        self.bar.update(output.last_hidden_state.shape[1])

    def show(self, answer: str) -> None:
        """Print all but the answer's end, which may turn out to begin a new question or a block of reasoning."""
        settled = answer[:-_UNSETTLED].rstrip()
        if len(settled) > len(self.printed):
            self._print(settled, end="")

    def finish(self, answer: str) -> None:
        self._print(answer, end="\n")

    def _print(self, text: str, end: str) -> None:
        self.bar.close()
        if self.prints:
            # If the text begins anew, what came before was reasoning without an opening mark.
            new = text.removeprefix(self.printed) if text.startswith(self.printed) else f"\n{text}"
            print(new, end=end, flush=True)
        self.printed = text
