"""Writes a model and its tokenizer to a folder, and never over something else."""

import contextlib
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from safetensors import SafetensorError
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_longctx.checkpoints.exporting.older_readers import restate_for_older_readers
from hf_longctx.hub.folder import LICENCES, copy_from_source
from hf_longctx.hub.tokenizer import save_tokenizer
from hf_longctx.messages import InputError
from hf_longctx.models.config import BackboneConfig


@contextlib.contextmanager
def whole_or_empty(folder: Path) -> Iterator[None]:
    """Remove what the block added to the folder if it fails, as on a full disk, so that it can be tried again."""
    before = set(folder.glob("*"))
    try:
        yield
    except BaseException as error:
        for path in set(folder.glob("*")) - before:
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
        if isinstance(error, SafetensorError):
            raise InputError(f"Cannot write {folder}: {error}") from error
        raise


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
