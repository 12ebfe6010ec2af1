"""Writes a model and its tokenizer to a folder. `outputs.whole` gives one that appears whole or not at all."""

from collections.abc import Callable
from pathlib import Path

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_longctx.checkpoints.exporting.older_readers import restate_for_older_readers
from hf_longctx.hub.folder import LICENCES, copy_from_source
from hf_longctx.hub.tokenizer import save_tokenizer
from hf_longctx.models.config import BackboneConfig


def save(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase | None,
    folder: Path,
    length: int = 0,
    write: Callable[[], object] | None = None,
) -> None:
    """Save the model, its tokenizer, and the licence files of the checkpoint that it came from.

    `write` takes the place of the model's `save_pretrained`.
    """
    if tokenizer is not None:  # first, so that the card knows of it
        save_tokenizer(tokenizer, folder, length)
    if write is None:
        model.save_pretrained(folder)
    else:
        write()
    if not isinstance(model.config, BackboneConfig):
        restate_for_older_readers(folder)
    copy_from_source(model.name_or_path, LICENCES, folder)
