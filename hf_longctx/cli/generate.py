"""`hf-longctx generate`."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from tqdm.auto import tqdm
from transformers import TextStreamer, set_seed
from typer.core import TyperCommand

from hf_longctx.checkpoints.load import from_checkpoint, read_config
from hf_longctx.cli import common
from hf_longctx.data.encode import Encoder
from hf_longctx.data.read import read_text
from hf_longctx.evaluation.answer import check_fits, complete, question_prompt
from hf_longctx.hub.tokenizer import load_tokenizer
from hf_longctx.messages import InputError
from hf_longctx.models.extension import extend_context


class OneQuestion(TyperCommand):
    """Refuses a second --question, which would replace the first without a word."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if sum(arg.partition("=")[0] == "--question" for arg in args) > 1:
            raise InputError("Give one --question. It may hold several sentences.")
        return super().parse_args(ctx, args)


def generate(
    model: common.ModelArgument,
    file: Annotated[list[Path] | None, typer.Option(help="A text file to read. Several are read in turn.")] = None,
    question: Annotated[str, typer.Option(help="Asked after the text. Without one, the text is continued.")] = "",
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 128,
    chunk_size: Annotated[int, typer.Option(min=1, help="Tokens of the prompt read at a time.")] = 2048,
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy.")] = 0,
    seed: int = 0,
    chat: Annotated[bool | None, typer.Option(help="Use the chat template. Default: for a question, if any.")] = None,
    template_arg: common.TemplateArgOption = None,
    max_length: Annotated[int | None, typer.Option(help="Extend the context to this first.")] = None,
    method: common.MethodOption = "yarn",
    param: common.ParamOption = None,
    device: common.DeviceOption = None,
    tokenizer: common.TokenizerOption = None,
    dtype: common.DtypeOption = "auto",
    as_json: common.JsonFlag = False,
) -> None:
    """Answer a question about a long file."""
    if not max_length and (param or method != "yarn"):
        raise InputError("--method and --param say how to extend the model, so they need --max-length.")
    text = "\n\n".join(map(read_text, file or []))
    place, config = common.pick_device(device), read_config(model)[1]
    encoder = Encoder(common.with_template_arguments(load_tokenizer(tokenizer or model), template_arg))
    prompt = question_prompt(encoder, text, question, chat if question else bool(chat))
    extension = common.extension(max_length, method, param) if max_length else None
    check_fits(extend_context(config, **extension) if extension else config, len(prompt) + max_new_tokens)

    loaded = from_checkpoint(model, dtype=dtype, device_map=place)
    if extension:
        extend_context(loaded, **extension)
    set_seed(seed)
    streamer = None if as_json else TextStreamer(encoder.tokenizer, skip_prompt=True, skip_special_tokens=True)
    options = {"prefill_chunk_size": chunk_size, "temperature": temperature, "streamer": streamer}
    with _reading(loaded, len(prompt)):
        new = complete(loaded, encoder, prompt, max_new_tokens, **options)
    answer = encoder.tokenizer.decode(new, skip_special_tokens=True)
    result = {"answer": answer, "prompt_tokens": len(prompt), "new_tokens": len(new)}
    common.report(lambda: result, lambda _: None, as_json)  # the streamer has shown it


@contextlib.contextmanager
def _reading(model: Any, tokens: int) -> Iterator[None]:
    """A progress bar over the chunks of a prompt."""
    bar = tqdm(total=tokens, desc="Reading", unit="token", leave=False, delay=2)

    def advance(_: Any, __: Any, output: Any) -> None:
        bar.update(output.last_hidden_state.shape[1])
        if bar.n >= tokens:
            bar.close()

    with bar, model.model.register_forward_hook(advance):
        yield
