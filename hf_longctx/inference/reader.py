"""Wraps the model under test, so that every measure can read any causal language model in the same way."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import psutil
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_longctx.checkpoints.adapters.adapter import base_of
from hf_longctx.checkpoints.any_model import load_any, revision_of
from hf_longctx.checkpoints.files import find
from hf_longctx.data.encode import Encoder
from hf_longctx.hub.tokenizer import load_tokenizer
from hf_longctx.inference.answer import complete, stop_tokens
from hf_longctx.inference.branches import CHUNK
from hf_longctx.inference.losses import Document, token_losses
from hf_longctx.inference.queries import Query, Reply, ask
from hf_longctx.inference.replies import answer_text
from hf_longctx.messages import InputError, say_once
from hf_longctx.models.decoder import Decoder, evaluating
from hf_longctx.models.extension import set_extension
from hf_longctx.ops.doctor import versions
from hf_longctx.outputs.journal import Journal, Result

REPORT_VERSION = 2
LONGEST = 1 << 24  # tokens in one input
DEFAULT_LENGTH = 16384  # for a model that states no context length
UNREAD = {
    "too_long": "too long for the model",
    "out_of_memory": "too long for this machine's memory",
    "not_finite": "given a loss that is not finite",
}

DataNames = str | list[str] | None  # what a report calls the text that was read


class Report(TypedDict, total=False):
    """The fields that every kind of report begins with. One that ran no model lacks those that describe it."""

    format_version: int
    kind: str
    name: str
    model: str | None
    revision: str | None
    extended: dict[str, object] | None
    context_length: int | None
    dtype: str
    device: str
    data: DataNames
    seed: int | None
    versions: dict[str, str | None]
    output_dir: str  # where a command saved it


def report_header(kind: str, name: str, data: DataNames, seed: int | None = None) -> Report:
    header = Report(format_version=REPORT_VERSION, kind=kind, name=name, model=None, revision=None)
    return header | {"data": data, "seed": seed, "versions": versions()}


class Answered(NamedTuple):
    """What the model made of a query."""

    text: str  # that it wrote, without any reasoning
    guessed: Sequence[bool] = ()  # whether each scored token was its first choice
    losses: Sequence[float] = ()


class UnreadError(InputError):
    """The model cannot read this input. Measures count such inputs by `reason`, and give them no score."""

    def __init__(self, reason: str, tokens: int) -> None:
        super().__init__(f"An input of {tokens:,} tokens is {UNREAD[reason]}.")
        self.reason = reason


class Reader:
    """A causal language model with its tokenizer. By default, questions go through a chat template if it has one."""

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        *,
        chat: bool | None = None,
        name: str | None = None,
    ) -> None:
        self.model, self.encoder = model, Encoder(tokenizer)
        self.chat = bool(tokenizer.chat_template) if chat is None else chat
        self.source = model.name_or_path
        self.name = name or Path(self.source).name or model.config.model_type
        self.revision: str | None = None  # a model in memory may have changed since it was loaded
        self.extension: dict[str, object] | None = None  # made on loading
        self._journal: Journal | None = None
        if len(tokenizer) > (known := Decoder(model).vocab_size):
            raise InputError(f"The tokenizer has {len(tokenizer):,} tokens, but the model only {known:,}.")

    @classmethod
    def load(
        cls,
        source: str | os.PathLike,
        *,
        tokenizer: PreTrainedTokenizerBase | None = None,
        chat: bool | None = None,
        name: str | None = None,
        revision: str | None = None,
        extension: dict[str, Any] | None = None,
        journal: str | os.PathLike | None = None,
        **options: Any,
    ) -> "Reader":
        """Load a model or an adapter from a Hub id or a folder. `options` are those of `from_pretrained`, and
        `extension` holds arguments of `extend_context`. With a `journal` file, no result is computed twice."""
        source = os.fspath(source)
        tokenizer = tokenizer_for(source, revision) if tokenizer is None else tokenizer
        model, short = load_any(source, revision, **options), Path(source).resolve().name
        if extension:
            set_extension(model, **extension)
            short += f" + {model.config.extension['method']}"
        reader = cls(model, tokenizer, chat=chat, name=name or short)
        reader.source, reader.revision, reader.extension = source, revision_of(source, revision), extension
        if journal is not None:
            identity = [reader.revision, extension, repr(options), reader.encoder.end, versions()]
            reader._journal = Journal(Path(journal), identity)
        return reader

    @property
    def context_length(self) -> int | None:
        """The context length that the config states. A recurrent model states none."""
        return Decoder(self.model).context_length

    def describe(self, kind: str, data: DataNames, seed: int | None = None) -> Report:
        return report_header(kind, self.name, data, seed) | {
            "model": self.source,
            "revision": self.revision,
            "extended": self.extension,
            "context_length": self.context_length,
            "dtype": str(self.model.dtype).removeprefix("torch."),
            "device": self.model.device.type,
        }

    def check(self, tokens: int) -> None:
        """Raise `UnreadError` if the input is too long. Only a model with RoPE can read beyond its stated length."""
        config, limit = self.model.config.get_text_config(), self.context_length
        if tokens > LONGEST or (limit and tokens > limit and not getattr(config, "rope_parameters", None)):
            raise UnreadError("too_long", tokens)
        # Linux would kill the process rather than raise. This is the least that the keys and values can take.
        if Decoder(self.model).supports("layers") and self.model.device.type == "cpu":
            numbers = 2 * len(config.full_attention_layers) * config.num_key_value_heads * config.head_dim
            if tokens * numbers * self.model.dtype.itemsize > psutil.virtual_memory().total:
                raise UnreadError("out_of_memory", tokens)
        if limit and tokens > limit:
            say_once(f"Some inputs are longer than the {limit:,} tokens that {self.name} states. They are read whole.")

    def complete(self, prompt: list[int], max_new_tokens: int) -> str:
        """Continue the prompt greedily, and return the new text without any reasoning."""
        return answer_text(self.encoder.tokenizer, prompt, self._new_tokens(prompt, max_new_tokens))

    def reply(self, prompt: list[int], max_new_tokens: int) -> str | None:
        """The same as `complete`, but None if the tokens ran out before the model had finished."""
        new = self._new_tokens(prompt, max_new_tokens)
        is_finished = new[-1] in stop_tokens(self.model) + self.encoder.end
        return answer_text(self.encoder.tokenizer, prompt, new) if is_finished else None

    def ask(self, text: list[int], queries: Sequence[Query]) -> list[Answered]:
        """Read the text once, and answer each query as if it alone followed the text."""
        tokens = len(text) + max(query.size for query in queries)
        stored = self._run(tokens, ["ask", text, queries], lambda: ask(self.model, self.encoder, text, queries))
        replies = [Reply(*reply) for reply in stored]  # a journal keeps them as lists
        _check_finite((loss for reply in replies for loss in reply.losses), tokens)
        return [
            Answered(answer_text(self.encoder.tokenizer, query.ids, reply.written), reply.guessed, reply.losses)
            for query, reply in zip(queries, replies)
        ]

    def losses(self, document: Document) -> list[float]:
        """Return the loss of every token but the first."""
        losses = self._run(len(document["input_ids"]), ["losses", document], lambda: token_losses(self.model, document))
        _check_finite(losses, len(document["input_ids"]))
        return losses

    def _new_tokens(self, prompt: list[int], most: int) -> list[int]:
        chunks = {"prefill_chunk_size": CHUNK} if Decoder(self.model).supports("chunked_prefill") else {}
        return self._run(
            len(prompt) + most,
            ["complete", prompt, most],
            lambda: complete(self.model, self.encoder, prompt, most, use_cache=True, **chunks),
        )

    def _run(self, tokens: int, question: object, compute: Callable[[], Result]) -> Result:
        self.check(tokens)
        try:
            with evaluating(self.model):
                return self._journal.get_or_compute(question, compute) if self._journal else compute()
        except (MemoryError, RuntimeError) as error:
            if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "allocate memory" not in str(error):
                raise
        raise UnreadError("out_of_memory", tokens)  # out here, it holds no frame with tensors in it


def _check_finite(losses: Iterable[float], tokens: int) -> None:
    if not all(map(math.isfinite, losses)):
        raise UnreadError("not_finite", tokens)


def tokenizer_for(source: str, revision: str | None = None) -> PreTrainedTokenizerBase:
    """Load a checkpoint's tokenizer, or its base model's if it is an adapter that has none."""
    hub = {"revision": revision}
    base = base_of(source, hub)
    if base and not find(source, "tokenizer_config.json", hub):
        return tokenizer_for(base)
    return load_tokenizer(source, revision)
