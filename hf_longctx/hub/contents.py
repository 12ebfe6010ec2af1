"""Chooses the files to publish. Only known files are taken, so optimiser state, logs and data stay behind."""

import json
import re
from pathlib import Path

from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id
from safetensors import SafetensorError, safe_open

from hf_longctx.hub.folder import CARD, FACTS, LICENCES, adapter_config, card_for, is_edited, read_facts, read_json
from hf_longctx.hub.names import is_hub_id
from hf_longctx.messages import InputError

Contents = dict[str, Path | bytes]  # by name in the repository

INDEX = "model.safetensors.index.json"
_MODEL = ("config.json", "generation_config.json", "modeling_hf_longctx.py")
_ADAPTER = ("adapter_config.json", "adapter_model.safetensors", "longctx_adapter.json")
_BESIDE = (
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "chat_template.jinja", "additional_chat_templates/*.jinja"),
    *(*LICENCES, CARD, FACTS),
)


def check_repo_id(repo_id: str) -> None:
    try:
        validate_repo_id(repo_id)
    except HFValidationError:
        raise InputError(f"{repo_id!r} is no name for a repository. Give one such as my-name/my-model.") from None


def check_verdict(folder: Path) -> None:
    """Refuse a model whose extension was measured, and did not work."""
    path = folder / "report.json"
    verdict = read_json(path).get("verdict") if path.is_file() else None
    if isinstance(verdict, dict) and verdict.get("worked") is False:
        raise InputError(
            f"The verdict on {folder} is that it does not work. {verdict.get('sentence', '')} "
            "Add --push-failed to push it anyway."
        )


def contents_of(folder: Path, repo_id: str, base: str | None = None) -> Contents:
    """Check the folder and list what to upload. `base` is the Hub id of an adapter's base, if it names a local one."""
    check_repo_id(repo_id)
    if not folder.is_dir():
        raise InputError(f"There is no folder {folder}.")
    adapter, facts = adapter_config(folder), read_facts(folder)
    if base and not adapter:
        raise InputError(f"Only an adapter takes a base, and {folder} holds none.")
    weights = ["adapter_model.safetensors"] if adapter else _weights(folder)
    for name in ("adapter_config.json" if adapter else "config.json", *weights):
        if not (folder / name).is_file():
            raise InputError(f"{folder} has no {name}, so it is no whole model with safetensors weights.")
        if name.endswith(".safetensors") and not is_whole_safetensors(folder / name):
            raise InputError(f"{folder / name} is damaged or incomplete.")
    paths = [path for name in (*(_ADAPTER if adapter else _MODEL), *_BESIDE) for path in sorted(folder.glob(name))]
    contents: Contents = {path.relative_to(folder).as_posix(): path for path in paths + [folder / w for w in weights]}

    if adapter:
        base = base or adapter.get("base_model_name_or_path")
        if not is_hub_id(base):
            raise InputError("This adapter's base model is not on the Hub. Push that first, and give its name as base.")
        adapter["base_model_name_or_path"] = base
        contents["adapter_config.json"] = json.dumps(adapter, indent=2).encode()
    card = (folder / CARD).read_bytes() if CARD in contents else b""
    if facts is None:
        contents.pop(FACTS, None)
    elif not is_edited(card):
        contents[CARD] = card = card_for(folder, facts, repo_id, adapter)
    for name in re.findall(r"!\[[^\]]*\]\((\w[\w.-]*\.(?:png|svg|jpg))\)", card.decode(errors="replace")):
        if (folder / name).is_file():  # a plot that the card shows
            contents[name] = folder / name
    return contents


def is_whole_safetensors(path: Path) -> bool:
    """Whether a safetensors file has a valid header and the size that the header states. No tensor is read."""
    try:
        safe_open(path, "pt")
    except SafetensorError:
        return False
    return True


def _weights(folder: Path) -> list[str]:
    """The names of the weights' files. As in loading, one whole file wins over shards."""
    if (folder / "model.safetensors").is_file() or not (folder / INDEX).is_file():
        return ["model.safetensors"]
    return [INDEX, *sorted({Path(name).name for name in read_json(folder / INDEX).get("weight_map", {}).values()})]
