"""What an extension starts from: the RoPE, the length and the window that the weights were trained with."""

import copy

from hf_longctx.messages import InputError
from hf_longctx.models.config import BackboneConfig
from hf_longctx.models.extension.methods import TRAINED_LENGTH, Fields, Plan, check_number
from hf_longctx.models.extension.record import original_fields, set_fields


def trained_rope(config: BackboneConfig) -> Fields:
    """The RoPE of full attention before the present extension."""
    rope = _unextended(config).rope
    if rope.get("rope_type") == "dynamic" and rope.get("alpha"):  # Hunyuan's way to state a larger, fixed base
        base = rope["rope_theta"] * rope["alpha"] ** (config.rotary_dim / (config.rotary_dim - 2))
        return {"rope_type": "default", "rope_theta": base}
    return rope


def window_everywhere(config: BackboneConfig) -> int | None:
    """The window, if every attention layer had one before the present extension."""
    original = _unextended(config)
    windows = [original.window_of(index) or 0 for index in original.attention_layers]
    return max(windows) if windows and all(windows) else None


def trained_reach(config: BackboneConfig) -> int:
    """The longest distance that the weights were trained to attend over, with any scaling that they arrived with."""
    rope, reach = trained_rope(config), original_fields(config)["max_position_embeddings"]
    if rope["rope_type"] == "yarn":  # Qwen's users add YaRN to a config and leave its length
        reach = max(reach, round(rope["factor"] * rope.get(TRAINED_LENGTH, 0)))
    return min(reach, window_everywhere(config) or reach)


def unscaled_length(config: BackboneConfig) -> int:
    """The length that the model was trained to before any scaling that its checkpoint arrived with."""
    rope, limit = trained_rope(config), original_fields(config)["max_position_embeddings"]
    if rope["rope_type"] == "linear":
        limit = round(limit / rope["factor"])
    return rope.get(TRAINED_LENGTH) or min(limit, window_everywhere(config) or limit)


def make_plan(config: BackboneConfig, max_length: int, length: int | None = None) -> Plan:
    """Plan an extension from `length`, or else from the unscaled length."""
    check_number("max_length", max_length, whole=True)
    length = length or unscaled_length(config)
    if max_length < length:
        raise InputError(f"max_length is {max_length:,}, but the model was trained to {length:,} tokens already.")
    return Plan(length, max_length, trained_rope(config)["rope_theta"], config.rotary_dim)


def _unextended(config: BackboneConfig) -> BackboneConfig:
    original = copy.deepcopy(config)
    set_fields(original, original_fields(config) | {"extension": None})
    return original
