"""Saving with a card, and `push_to_hub`, for our models and for adapters on them."""

import contextlib
import os
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_longctx.hub.card import Facts
from hf_longctx.hub.folder import update_card, write_card
from hf_longctx.hub.tokenizer import load_tokenizer, save_tokenizer
from hf_longctx.hub.upload import Repository
from hf_longctx.messages import InputError, logger
from hf_longctx.models.config import BackboneConfig
from hf_longctx.models.extension import Fields, note_training, unscaled_length

NO_HISTORY: Fields = {"base_model": None, "licence": {}, "runs": []}
# Each is called with a model whose weights are about to be read, as every way of saving it or its adapter does.
BEFORE_STATE_DICT: list[Callable[[PreTrainedModel], None]] = []
_HEADS = ("ForCausalLM", "ForSequenceClassification")


def facts_of(model: PreTrainedModel) -> Facts:
    """What the card says of one of our models, which may have an adapter."""
    plain = model.get_base_model() if hasattr(model, "get_base_model") else model
    config = plain.config
    facts = {
        "model_type": config.model_type,
        "stock": not isinstance(config, BackboneConfig),
        "head": next((head for head in _HEADS if type(plain).__name__.endswith(head)), ""),
        "layers": dict(Counter(_layer_kinds(config))),
        "parameters": sum(parameter.numel() for parameter in plain.parameters()),
        "context_length": config.context_length if config.attention_layers else None,
        "extension": extension_of(config),
        "metadata": {"tags": list(plain.model_tags or [])},
    }
    return NO_HISTORY | (config.history or {}) | facts


def _layer_kinds(config: BackboneConfig) -> list[str]:
    windowed = set(config.window_layers or ()) & set(config.attention_layers) if config.sliding_window else ()
    return [f"{kind} with a window" if index in windowed else kind for index, kind in enumerate(config.mixers)]


def extension_of(config: BackboneConfig) -> Fields | None:
    if not config.extension:
        return None
    length = config.rope.get("original_max_position_embeddings") or unscaled_length(config)
    values = dict(config.rope if config.use_rope else {}) | (config.self_extend or {})
    length = values.pop("trained_length", length)
    values |= {name: value for name in ("sliding_window", "sink_tokens") if (value := getattr(config, name))}
    return {"method": config.extension["method"], "original_length": length, "parameters": values}


class Pushing:
    config: BackboneConfig
    name_or_path: str
    save_pretrained: Callable[..., None]

    def push_to_hub(
        self,
        repo_id: str,
        *,
        tokenizer: PreTrainedTokenizerBase | None = None,
        base: str | None = None,
        private: bool | None = None,
        token: str | bool | None = None,
        revision: str | None = None,
        tags: list[str] | str | None = None,
        max_shard_size: int | str = "50GB",
        commit_message: str | None = None,
        commit_description: str | None = None,
        create_pr: bool = False,
    ) -> CommitInfo:
        """Uploads the weights, the config, the loading stub, the tokenizer and a card, in one commit.

        The default `tokenizer` is that of the checkpoint that this model came from, unless the repository has one.
        `base` is the Hub id of an adapter's base model, if that was loaded from a folder.
        """
        repository = Repository(repo_id, token, private, revision)
        if tokenizer is None and not repository.holds("tokenizer_config.json"):
            with contextlib.suppress(InputError):
                tokenizer = load_tokenizer(self.name_or_path) if self.name_or_path else None
            if tokenizer is None:
                logger.warning("No tokenizer is known for this model, so none is pushed. Pass tokenizer=.")
        with tempfile.TemporaryDirectory() as name:
            if tokenizer is not None:
                save_tokenizer(tokenizer, Path(name), self.config.context_length)
            self.save_pretrained(name, max_shard_size=max_shard_size)
            if tags:
                own = facts_of(self)["metadata"]["tags"]
                update_card(Path(name), metadata={"tags": own + ([tags] if isinstance(tags, str) else list(tags))})
            commit = {"commit_message": commit_message, "commit_description": commit_description}
            return repository.upload(Path(name), base, create_pr=create_pr, **commit)


class Publishing(Pushing):
    should_save_on_this_rank: Callable[[bool], bool]

    def state_dict(self, *args: object, **kwargs: object) -> dict[str, Tensor]:
        for prepare in BEFORE_STATE_DICT:
            prepare(self)
        return super().state_dict(*args, **kwargs)  # type: ignore[misc]

    def save_pretrained(
        self,
        save_directory: str | os.PathLike,
        is_main_process: bool = True,
        state_dict: dict[str, Tensor] | None = None,
        push_to_hub: bool = False,
        *args: object,
        **kwargs: Any,
    ) -> None:
        """Save as transformers does, and then write the card."""
        folder, writes, repository = Path(save_directory), self.should_save_on_this_rank(is_main_process), None
        commit = {name: kwargs.pop(name) for name in ("commit_message", "create_pr") if name in kwargs}
        if push_to_hub and writes:
            access = (kwargs.pop(name, None) for name in ("token", "private", "revision"))
            repository = Repository(kwargs.pop("repo_id", folder.resolve().name), *access)
        note_training(self)
        super().save_pretrained(save_directory, is_main_process, state_dict, False, *args, **kwargs)
        if writes and folder.is_dir():
            write_card(folder, facts_of(self))
        if repository:
            repository.upload(folder, **commit)
