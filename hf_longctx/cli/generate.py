"""`hf-longctx generate` and `chat`."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer
from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase, TextStreamer, set_seed
from transformers.utils import ModelOutput

from hf_longctx.checkpoints.load import from_checkpoint, read_config
from hf_longctx.cli import common
from hf_longctx.data.encode import Encoder
from hf_longctx.data.reading.sources import as_source
from hf_longctx.hub.tokenizer import load_tokenizer
from hf_longctx.inference.answer import Exchange, check_fits, question_prompt
from hf_longctx.inference.baselines import STRATEGIES
from hf_longctx.inference.open_text import OpenText, Reply
from hf_longctx.messages import InputError, check_known, logger
from hf_longctx.models.extension import extend_context


@dataclass
class Asking:
    """The options of both commands."""

    model: common.ModelArgument
    file: Annotated[list[Path] | None, typer.Option(help="A file, folder, pattern or repo:FOLDER. May repeat.")] = None
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 128
    chunk_size: Annotated[int, common.length_option("Tokens of the prompt read at a time.")] = 2048
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy.")] = 0
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1)] = 0
    chat: Annotated[bool | None, typer.Option(help="Use the chat template. Default: for a question, if any.")] = None
    template_arg: common.TemplateArgOption = None
    strategy: Annotated[str, typer.Option(help=f"If the text does not fit: {', '.join(STRATEGIES)}.")] = "whole"
    max_length: Annotated[int | None, common.length_option("Extend the context to this first.", least=0)] = None
    method: common.MethodOption = "yarn"
    param: common.ParamOption = None
    device: common.DeviceOption = None
    tokenizer: common.TokenizerOption = None
    dtype: common.DtypeOption = "auto"
    as_json: common.JsonFlag = False

    def open(self, questions: list[str], keep: bool) -> OpenText:
        """Read the files, refuse any of the questions that does not fit, and only then load the model."""
        check_known("strategy", [self.strategy], STRATEGIES)
        extension = common.extension(self.max_length or None, self.method, self.param)
        text = "\n\n".join(as_source(path).whole_text() for path in self.file or [])
        place, config = common.pick_device(self.device), read_config(self.model)[1]
        config = extend_context(config, **extension) if extension else config
        tokenizer = common.with_template_arguments(load_tokenizer(self.tokenizer or self.model), self.template_arg)
        chat = self.chat if all(questions) else bool(self.chat)
        longest = max(len(question_prompt(Encoder(tokenizer), text, question, chat)) for question in questions)
        if self.strategy == "whole":
            check_fits(config, longest + self.max_new_tokens)

        loaded = from_checkpoint(self.model, dtype=self.dtype, device_map=place)
        if extension:
            extend_context(loaded, **extension)
        return OpenText(
            loaded, tokenizer, text, chat=chat, strategy=self.strategy, chunk_size=self.chunk_size, keep=keep
        )

    def ask(self, opened: OpenText, question: str, earlier: list[Exchange]) -> Reply:
        """Answer a question. Without --json, print the answer as it is written."""
        set_seed(self.seed)  # so that each question gets the answer that it would get alone
        display = _Display(opened.encoder.tokenizer, prints=not self.as_json)
        options = {"temperature": self.temperature, "streamer": display}
        with display.bar, opened.model.base_model.register_forward_hook(display.count):
            reply = opened.ask(question, earlier=earlier, max_new_tokens=self.max_new_tokens, **options)
        if not display.has_answered:  # a strategy's answer comes all at once
            display.on_finalized_text(reply["answer"], stream_end=True)
        return reply


@common.with_options(Asking)
def generate(
    asking: Asking,
    context: typer.Context,
    question: Annotated[str, typer.Option(help="May repeat. Without one, the text is continued.")] = "",
) -> None:
    """Answer questions about long files, which are read only once."""
    questions = context.meta["questions"] or [question]
    if len(questions) > 1 and not all(map(str.strip, questions)):
        raise InputError("One of the questions is empty.")
    opened, replies = asking.open(questions, keep=len(questions) > 1), []
    for asked in questions:
        if len(questions) > 1 and not asking.as_json:
            print(f"> {asked}")
        replies.append(asking.ask(opened, asked, []))
    common.report(lambda: {**replies[0], "answers": replies}, lambda _: None, asking.as_json)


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
        except InputError as error:  # the text has been read, and another question may fit
            logger.warning(error)
            continue
        earlier.append((line, replies[-1]["answer"]))
    common.report(lambda: {"answers": replies}, lambda _: None, asking.as_json)


def _typed_lines() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.strip()


class _Display(TextStreamer):
    """Counts the tokens that the model reads, and then prints the answer as it is written."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, prints: bool) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.bar = tqdm(desc="Reading", unit=" tokens", leave=False, delay=2)
        self.prints, self.has_answered = prints, False

    def count(self, _: object, __: object, output: ModelOutput) -> None:
        self.bar.update(output.last_hidden_state.shape[1])

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.bar.close()
        self.has_answered = True
        if self.prints:
            super().on_finalized_text(text, stream_end)
