"""Restates an exported folder's settings as transformers 4 reads them, as do llama.cpp's converter and many servers.

They pass over what they do not know, so without this an extended model loads there unextended, and without a word.
transformers 5 reads both forms.
"""

import json
from collections.abc import Callable
from pathlib import Path

from hf_longctx.checkpoints.families import FAMILIES
from hf_longctx.checkpoints.families.family import Fields
from hf_longctx.messages import InputError, say_once
from hf_longctx.models.stock.config import full_attention_rope, rope_as_read


def restate_for_older_readers(folder: Path) -> None:
    _edit(folder / "config.json", _restate_config)
    if (folder / "tokenizer_config.json").is_file():
        _edit(folder / "tokenizer_config.json", _restate_tokenizer)


def _edit(path: Path, change: Callable[[Fields], None]) -> None:
    settings = json.loads(path.read_bytes())
    change(settings)
    path.write_text(json.dumps(settings, indent=2, ensure_ascii=False, sort_keys=True) + "\n", encoding="utf-8")


def _restate_config(config: Fields) -> None:
    config["torch_dtype"] = config.get("dtype")
    older = _older_rope(config.get("rope_parameters") or {})
    if family := FAMILIES.get(config["model_type"]):
        config |= older
        family.restate(config)
    elif _means_the_same(config, config | older):
        config |= older
    else:
        say_once("This model's RoPE has no form that transformers 4 reads. Load it with transformers 5.")


def _older_rope(parameters: Fields) -> Fields:
    older, scaling = Fields(), dict(full_attention_rope(parameters))
    for name in ("rope_theta", "partial_rotary_factor"):
        if name in scaling:
            older[name] = scaling.pop(name)
    if scaling.get("rope_type", "default") != "default":
        older["rope_scaling"] = scaling
    if scaling.get("rope_type") == "longrope":  # the one method that looks for this outside its own settings
        older["original_max_position_embeddings"] = scaling["original_max_position_embeddings"]
    return older


def _means_the_same(config: Fields, restated: Fields) -> bool:
    """Whether transformers 5 reads one RoPE from both. It may not, where each kind of layer has its own."""
    try:
        return rope_as_read(restated) == rope_as_read(config)
    except InputError:
        return False


def _restate_tokenizer(config: Fields) -> None:
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
