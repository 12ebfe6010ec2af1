"""Writes the card and the licence files of a saved folder.

The card's facts are stored beside it, so that it can be written again without the model.
"""

import contextlib
import functools
import hashlib
import json
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

import yaml
from huggingface_hub import ModelCard, ModelCardData
from huggingface_hub.repocard import REGEX_YAML_BLOCK
from transformers.utils import cached_file

from hf_longctx.hub.card import Facts, Place, render
from hf_longctx.hub.names import is_hub_id
from hf_longctx.messages import InputError, say_once
from hf_longctx.outputs.whole import whole_file, write_bytes, write_json

CARD, FACTS = "README.md", "provenance.json"
LICENCES = ("LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE", "NOTICE.txt", "USE_POLICY.md")
FACTS_VERSION = 1
_MARK = "<!-- Written by hf_longctx, and rewritten at every save until you edit it: {} -->"


def write_card(folder: Path, facts: Facts) -> None:
    """Replace the folder's facts, and write its card from them. A card that the user edited is kept."""
    write_json(folder / FACTS, {"format_version": FACTS_VERSION} | facts)
    if (folder / CARD).is_file() and is_edited((folder / CARD).read_bytes()):
        say_once(
            f"{folder / CARD} was not written by hf_longctx or was edited, so it is kept. Delete it for a new one."
        )
    else:
        write_bytes(folder / CARD, card_for(folder, facts))


def update_card(folder: Path, **parts: Mapping[str, object]) -> None:
    """Add to the card's `evaluations` or `metadata`, and write it again for the files that are there now."""
    if (facts := read_facts(folder)) is None:
        raise InputError(f"{folder} has no {FACTS}, so it was not saved by hf_longctx and has no card to add to.")
    write_card(folder, facts | {name: {**facts.get(name, {}), **values} for name, values in parts.items()})


def copy_measurements(source: Path, target: Path) -> Facts:
    """Copy the plots to a folder whose model has the same logits, and return the evaluations and the metadata."""
    facts = read_facts(source) or {}
    for name in (Path(found["plot"]).name for found in facts.get("evaluations", {}).values() if found["plot"]):
        if (source / name).is_file():
            _copy(source / name, target / name)
    return {name: facts[name] for name in ("evaluations", "metadata") if name in facts}


def copy_from_source(source: str, names: tuple[str, ...], folder: Path) -> None:
    """Copy those of these files that `source` has. It is a folder or a Hub id, and may be empty or out of reach."""
    for name in names if source else ():
        path = _downloaded(source, name) if is_hub_id(source) else Path(source, name)
        if path and path.is_file() and path.resolve() != (folder / name).resolve():
            _copy(path, folder / name)


def _copy(source: Path, target: Path) -> None:
    with whole_file(target) as part:
        shutil.copyfile(source, part)


@functools.cache
def _downloaded(repo_id: str, name: str) -> Path | None:
    with contextlib.suppress(OSError):
        return Path(cached_file(repo_id, name))
    return None


def read_facts(folder: Path) -> Facts | None:
    if not (folder / FACTS).is_file():
        return None
    facts = read_json(folder / FACTS)
    if facts.get("format_version", 0) > FACTS_VERSION:
        raise InputError(f"{folder / FACTS} has a newer format than this hf_longctx reads. Upgrade hf_longctx.")
    return facts if {"format_version", "runs", "stock"} <= facts.keys() else None  # else another tool's


def read_json(path: Path) -> Facts:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is not a JSON object: {error}") from None


def adapter_config(folder: Path) -> Facts | None:
    is_adapter = (folder / "adapter_config.json").is_file() and not (folder / "config.json").is_file()
    return read_json(folder / "adapter_config.json") if is_adapter else None


def card_for(folder: Path, facts: Facts, repo_id: str | None = None, adapter: Facts | None = None) -> bytes:
    """The card's text, with a digest in its last line by which `is_edited` knows it again."""
    name = repo_id.rpartition("/")[2] if repo_id else folder.resolve().name
    has_tokenizer, chats = ((folder / file).is_file() for file in ("tokenizer_config.json", "chat_template.jinja"))
    content = str(render(facts, Place(name, repo_id or ".", has_tokenizer, chats, adapter or adapter_config(folder))))
    return f"{content}\n{_MARK.format(_digest(content))}\n".encode()


def card_metadata(content: bytes) -> Facts:
    """The YAML block of a card. It is empty if there is none that can be read."""
    try:
        found = yaml.safe_load(block[2]) if (block := REGEX_YAML_BLOCK.search(_decoded(content))) else {}
    except (yaml.YAMLError, ValueError, RecursionError):
        return {}
    return found if isinstance(found, dict) else {}


def is_edited(content: bytes) -> bool:
    """Whether a user wrote or changed this card. Loading and saving it is no change, nor is the Hub's blank form."""
    text = _decoded(content)
    before, marked, after = text.rpartition(_MARK.partition("{}")[0])
    if marked:
        return marked + after.strip() != _MARK.format(_digest(before))
    if notice := re.search(r"^This is the model card of .* automatically generated\.$", text, re.MULTILINE):
        blank = ModelCard.from_template(ModelCardData(), model_description=notice[0]).text
        return _body(text) != blank.split() or bool(card_metadata(content).keys() - {"library_name", "tags"})
    return bool(text.strip())


def _digest(text: str) -> str:
    meaning = [yaml.safe_dump(card_metadata(text.encode())), _body(text)]
    return hashlib.sha256(json.dumps(meaning).encode()).hexdigest()[:16]


def _body(text: str) -> list[str]:
    return REGEX_YAML_BLOCK.sub("", text, count=1).split()


def _decoded(content: bytes) -> str:
    return content.decode("utf-8-sig", "replace")
