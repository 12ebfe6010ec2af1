"""The model under test: what it is, what it can take, and what the measures ask of it."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch

from hf_longctx.checkpoints.adapter import base_of
from hf_longctx.checkpoints.any_model import load_any, revision_of
from hf_longctx.checkpoints.files import find
from hf_longctx.data.encode import Encoder
from hf_longctx.evaluation.answer import complete
from hf_longctx.evaluation.journal import Journal
from hf_longctx.evaluation.losses import Document, evaluating, token_guesses, token_losses
from hf_longctx.hub.tokenizer import load_tokenizer
from hf_longctx.messages import InputError, say_once
from hf_longctx.models.config import BackboneConfig
from hf_longctx.models.extension import set_extension
from hf_longctx.ops.doctor import versions

REPORT_VERSION = 1
LONGEST = 1 << 24  # tokens in one input
UNREAD = {
    "too_long": "too long for the model",
    "out_of_memory": "too long for this machine's memory",
    "not_finite": "given a loss that is not finite",
}
_PREFILL_CHUNK = 32768

Report = dict[str, Any]


class UnreadError(InputError):
    """The model cannot read this input. Measures count such inputs by `reason`, and give them no score."""

    def __init__(self, reason: str, tokens: int) -> None:
        super().__init__(f"An input of {tokens:,} tokens is {UNREAD[reason]}.")
        self.reason = reason


class Reader:
    """Any causal language model with its tokenizer. By default, questions go through a chat template if it has one."""

    def __init__(self, model: Any, tokenizer: Any, *, chat: bool | None = None, name: str | None = None) -> None:
        self.model, self.encoder = model, Encoder(tokenizer)
        self.chat = bool(tokenizer.chat_template) if chat is None else chat
        self.source = model.name_or_path
        self.name = name or Path(self.source).name or model.config.model_type
        self.revision: str | None = None  # a model in memory may have changed since it was loaded
        self.extension: dict[str, Any] | None = None  # made on loading
        self._journal: Journal | None = None
        self._ours = isinstance(model.config, BackboneConfig)
        if len(tokenizer) > (known := model.config.get_text_config().vocab_size):
            raise InputError(f"The tokenizer has {len(tokenizer):,} tokens, but the model only {known:,}.")

    @classmethod
    def load(
        cls,
        source: str | os.PathLike,
        *,
        tokenizer: Any = None,
        chat: bool | None = None,
        name: str | None = None,
        revision: str | None = None,
        extension: dict[str, Any] | None = None,
        journal: str | os.PathLike | None = None,
        **options: Any,
    ) -> "Reader":
        """From a Hub id or a folder, of a model or an adapter. `options` are those of `from_pretrained`, and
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
        """As the config states it. A recurrent model states none."""
        config = self.model.config.get_text_config()
        if self._ours:
            return config.context_length if "attention" in config.mixers else None
        return getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)

    def describe(self, kind: str, data: Any, seed: int | None = None) -> Report:
        """What every report begins with."""
        return {
            "format_version": REPORT_VERSION,
            "kind": kind,
            "name": self.name,
            "model": self.source,
            "revision": self.revision,
            "extended": self.extension,
            "context_length": self.context_length,
            "dtype": str(self.model.dtype).removeprefix("torch."),
            "device": self.model.device.type,
            "data": data,
            "seed": seed,
            "versions": versions(),
        }

    def check(self, tokens: int) -> None:
        """RoPE goes on past the stated length, and how well is what we measure. A table of positions ends there."""
        config, limit = self.model.config.get_text_config(), self.context_length
        if tokens > LONGEST or (limit and tokens > limit and not getattr(config, "rope_parameters", None)):
            raise UnreadError("too_long", tokens)
        # Linux would kill the process rather than raise. This is the least that the keys and values can take.
        if self._ours and self.model.device.type == "cpu":
            far = sum(m == "attention" and not config.attention_pattern(i).window for i, m in enumerate(config.mixers))
            size = 2 * far * config.num_key_value_heads * config.head_dim * self.model.dtype.itemsize
            if tokens * size > psutil.virtual_memory().total:
                raise UnreadError("out_of_memory", tokens)
        if limit and tokens > limit:
            say_once(f"Some inputs are longer than the {limit:,} tokens that {self.name} states. They are read whole.")

    def complete(self, prompt: list[int], max_new_tokens: int) -> str:
        """Greedily."""
        options = {"num_beams": 1, "use_cache": True} | ({"prefill_chunk_size": _PREFILL_CHUNK} if self._ours else {})
        new = self._run(
            len(prompt) + max_new_tokens,
            ["complete", prompt, max_new_tokens],
            lambda: complete(self.model, self.encoder, prompt, max_new_tokens, **options),
        )
        return self.encoder.tokenizer.decode(new, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def losses(self, document: Document) -> list[float]:
        tokens = len(document["input_ids"])
        losses = self._run(tokens, ["losses", document], lambda: token_losses(self.model, document))
        if not torch.tensor(losses).isfinite().all():
            raise UnreadError("not_finite", tokens)
        return losses

    def guesses(self, document: Document) -> list[tuple[float, bool]]:
        """For each label in order, its loss and whether it was the model's first choice."""
        tokens = len(document["input_ids"])
        guesses = self._run(tokens, ["guesses", document], lambda: token_guesses(self.model, document))
        if not torch.tensor([loss for loss, _ in guesses]).isfinite().all():
            raise UnreadError("not_finite", tokens)
        return guesses

    def _run(self, tokens: int, question: Any, compute: Callable[[], Any]) -> Any:
        self.check(tokens)
        try:
            with evaluating(self.model):
                return self._journal.recall(question, compute) if self._journal else compute()
        except (MemoryError, RuntimeError) as error:
            if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "allocate memory" not in str(error):
                raise
        raise UnreadError("out_of_memory", tokens)  # out here, it holds no frame with tensors in it


def tokenizer_for(source: str, revision: str | None = None) -> Any:
    """An adapter without a tokenizer has its base model's."""
    hub = {"revision": revision}
    base = base_of(source, hub)
    if base and not find(source, "tokenizer_config.json", hub):
        return load_tokenizer(base)
    return load_tokenizer(source, revision)
