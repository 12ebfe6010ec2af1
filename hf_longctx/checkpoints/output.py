"""Writes a model and its tokenizer to a folder, and never over something else."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_longctx.hub.tokenizer import save_tokenizer
from hf_longctx.messages import InputError


def check_unused(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is already in use. Choose another output folder; nothing was changed.")
    parent = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise InputError(f"Cannot write {folder}: {parent} is not a writable folder.")


@contextlib.contextmanager
def whole_or_empty(folder: Path) -> Iterator[None]:
    """Goes around filling a folder. If that fails, as on a full disk, what was added is removed, for another try."""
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


def save(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None, folder: Path, length: int = 0) -> None:
    if tokenizer is not None:  # first, so that the card knows of it
        save_tokenizer(tokenizer, folder, length)
    model.save_pretrained(folder)


def write_json(path: Path, value: Any) -> None:
    """Whole or not at all."""
    part = path.with_name(f"{path.name}.part")
    part.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
    part.replace(path)
