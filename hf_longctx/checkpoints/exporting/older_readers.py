"""Restates a stock config by the names that transformers 4 reads, as do llama.cpp's converter and many servers.

They pass over what they do not know, so without this an extended model loads there unextended, and without a word.
transformers 5 reads both forms.
"""

import json
import os
from collections.abc import Callable
from pathlib import Path

from transformers import CONFIG_MAPPING, PreTrainedConfig

from hf_longctx.checkpoints.families import FAMILIES
from hf_longctx.checkpoints.families.family import Fields, attention_period
from hf_longctx.messages import InputError, say_once
from hf_longctx.models.stock.config import FULL, SLIDING, full_attention_rope, rope_as_read
from hf_longctx.models.stock.subclass import subclass
from hf_longctx.outputs.whole import write_json

_EXPERT_COUNTS = {"num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"}
# Some checkpoints are published with layers that guess further tokens. No causal language model holds those.
_PREDICTION_LAYERS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")


def with_older_names(config: PreTrainedConfig) -> PreTrainedConfig:
    """Make this very config state its settings in both forms whenever it is saved."""
    if not isinstance(config, _SavesBothForms):
        config.__class__ = subclass(type(config), (_SavesBothForms, type(config)), _members)
    return config


class _SavesBothForms:
    def to_json_file(self, json_file_path: str | os.PathLike, use_diff: bool = True) -> None:
        super().to_json_file(json_file_path, use_diff)  # type: ignore[misc]
        edit_config(Path(json_file_path), _restate)


def _members(stock: type[PreTrainedConfig]) -> dict[str, object]:
    return {"__init__": stock.__init__, "__eq__": stock.__eq__}  # transformers would write new ones, without checks


def restate_for_older_readers(folder: Path) -> None:
    edit_config(folder / "config.json", _restate)


def edit_config(path: Path, change: Callable[[Fields], None]) -> None:
    config = json.loads(path.read_bytes())
    change(config)
    write_json(path, dict(sorted(config.items())))


def _restate(config: Fields) -> None:
    config["torch_dtype"] = config.get("dtype")
    config |= {name: 0 for name in _PREDICTION_LAYERS if config.get(name)}
    for older, newer in CONFIG_MAPPING[config["model_type"]].attribute_map.items():
        if {older, newer} <= _EXPERT_COUNTS and newer in config:
            config[older] = config[newer]

    older_rope = _older_rope(config.get("rope_parameters") or {})
    if family := FAMILIES.get(config["model_type"]):
        config |= older_rope
        family.restate(config)
        return
    rename = _OWN_NAMES.get(config["model_type"])
    renamed = rename(config, older_rope) if rename else older_rope
    if renamed is not None and _means_the_same(config, config | renamed):
        config |= renamed
    else:
        config["rope_theta"] = None  # an older reader stops at this, where it would otherwise take its default
        say_once("This model's RoPE has no form that transformers 4 reads, so it opens only in transformers 5.")


def _older_rope(parameters: Fields) -> Fields:
    older, scaling = Fields(), dict(full_attention_rope(parameters))
    for name in ("rope_theta", "partial_rotary_factor"):
        if name in scaling:
            older[name] = scaling.pop(name)
    if scaling.get("rope_type", "default") != "default":
        older["rope_scaling"] = scaling
    # transformers 4 looks for this outside LongRoPE's settings. So do older converters for llama3, and else take 8,192.
    if scaling.get("rope_type") in ("longrope", "llama3"):
        older["original_max_position_embeddings"] = scaling["original_max_position_embeddings"]
    return older


def _means_the_same(config: Fields, restated: Fields) -> bool:
    """Whether transformers 5 reads one RoPE from both. It may not, where each kind of layer has its own."""
    try:
        found, wanted = rope_as_read(restated), rope_as_read(config)
    except InputError:
        return False
    found.pop("type", None)  # the older name of rope_type, which is kept beside it
    wanted.pop("type", None)
    return found == wanted


def _gpt_neox(config: Fields, older: Fields) -> Fields:
    return older | {"rotary_emb_base": older["rope_theta"], "rotary_pct": older["partial_rotary_factor"]}


def _gemma3(config: Fields, older: Fields) -> Fields:
    older = older | {"rope_local_base_freq": config["rope_parameters"][SLIDING]["rope_theta"]}
    full = [index for index, kind in enumerate(config["layer_types"]) if kind == FULL]
    period = attention_period(full, len(config["layer_types"]))
    return older | ({"sliding_window_pattern": period} if period else {})


def _one_base(config: Fields, older: Fields) -> Fields | None:
    """Older readers give one base to all layers."""
    return older if config["rope_parameters"][SLIDING]["rope_theta"] == older["rope_theta"] else None


def _unscaled(config: Fields, older: Fields) -> Fields | None:
    """transformers 4 reads a base and no scaling."""
    return None if "rope_scaling" in older else older


def _phi3(config: Fields, older: Fields) -> Fields:
    """transformers 4 takes these three settings and no more, and MLX needs the name `type`."""
    scaling = older.get("rope_scaling", {})
    if not scaling or scaling.keys() & {"factor", "attention_factor"}:
        return older
    divisors = {name: scaling[name] for name in ("short_factor", "long_factor")}
    return older | {"rope_scaling": {"type": "longrope", **divisors}}


# The families that name their RoPE in a way of their own. Each gives the older names, or None if they cannot state it.
_OWN_NAMES: dict[str, Callable[[Fields, Fields], Fields | None]] = {
    "gpt_neox": _gpt_neox,
    "gemma3_text": _gemma3,
    "gemma3n_text": _gemma3,
    "olmo3": _one_base,
    "modernbert-decoder": lambda config, older: _one_base(config, older) and _unscaled(config, older),
    "nemotron": _unscaled,
    "phi3": _phi3,
}
