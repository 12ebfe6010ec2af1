"""Wraps the model under test, so that every measure can read any causal language model in the same way."""

import math
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypedDict

import psutil
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_longctx.checkpoints.adapters.adapter import base_of
from hf_longctx.checkpoints.any_model import load_any, revision_of
from hf_longctx.checkpoints.files import find
from hf_longctx.data.encode import Encoder
from hf_longctx.hub.tokenizer import load_tokenizer
from hf_longctx.inference.answer import complete
from hf_longctx.inference.losses import Document, evaluating, token_guesses, token_losses
from hf_longctx.messages import InputError, say_once
from hf_longctx.models.config import BackboneConfig
from hf_longctx.models.extension import set_extension
from hf_longctx.models.stock.config import StockConfig
from hf_longctx.ops.doctor import versions
from hf_longctx.outputs.journal import Journal, Result

REPORT_VERSION = 1
LONGEST = 1 << 24  # tokens in one input
DEFAULT_LENGTH = 16384  # for a model that states no context length
UNREAD = {
    "too_long": "too long for the model",
    "out_of_memory": "too long for this machine's memory",
    "not_finite": "given a loss that is not finite",
}
_PREFILL_CHUNK = 32768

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
        self._ours = isinstance(model.config, BackboneConfig)
        if len(tokenizer) > (known := model.config.get_text_config().vocab_size):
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
        config = self.model.config.get_text_config()
        if isinstance(config, BackboneConfig | StockConfig):
            return config.context_length if config.attention_layers else None
        return getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)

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
        if self._ours and self.model.device.type == "cpu":
            numbers = 2 * len(config.full_attention_layers) * config.num_key_value_heads * config.head_dim
            if tokens * numbers * self.model.dtype.itemsize > psutil.virtual_memory().total:
                raise UnreadError("out_of_memory", tokens)
        if limit and tokens > limit:
            say_once(f"Some inputs are longer than the {limit:,} tokens that {self.name} states. They are read whole.")

    def complete(self, prompt: list[int], max_new_tokens: int) -> str:
        """Continue the prompt greedily, and return the new text."""
        options = {"num_beams": 1, "use_cache": True} | ({"prefill_chunk_size": _PREFILL_CHUNK} if self._ours else {})
        new = self._run(
            len(prompt) + max_new_tokens,
            ["complete", prompt, max_new_tokens],
            lambda: complete(self.model, self.encoder, prompt, max_new_tokens, **options),
        )
        return self.encoder.tokenizer.decode(new, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def losses(self, document: Document) -> list[float]:
        """Return the loss of every token but the first."""
        losses = self._run(len(document["input_ids"]), ["losses", document], lambda: token_losses(self.model, document))
        _check_finite(losses, document)
        return losses

    def guesses(self, document: Document) -> list[tuple[float, bool]]:
        """Return each label's loss, and whether it was the model's first choice."""
        tokens = len(document["input_ids"])
        found = self._run(tokens, ["guesses", document], lambda: token_guesses(self.model, document))
        _check_finite((loss for loss, _ in found), document)
        return found

    def _run(self, tokens: int, question: object, compute: Callable[[], Result]) -> Result:
        self.check(tokens)
        try:
            with evaluating(self.model):
                return self._journal.get_or_compute(question, compute) if self._journal else compute()
        except (MemoryError, RuntimeError) as error:
            if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "allocate memory" not in str(error):
                raise
        raise UnreadError("out_of_memory", tokens)  # out here, it holds no frame with tensors in it


def _check_finite(losses: Iterable[float], document: Document) -> None:
    if not all(map(math.isfinite, losses)):
        raise UnreadError("not_finite", len(document["input_ids"]))


def tokenizer_for(source: str, revision: str | None = None) -> PreTrainedTokenizerBase:
    """Load a checkpoint's tokenizer, or its base model's if it is an adapter that has none."""
    hub = {"revision": revision}
    base = base_of(source, hub)
    if base and not find(source, "tokenizer_config.json", hub):
        return load_tokenizer(base)
    return load_tokenizer(source, revision)
