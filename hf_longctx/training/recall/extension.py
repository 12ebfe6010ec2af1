"""Lists the RoPEs that recall training chooses from. Each is one that the family's servers apply."""

import copy
from typing import Any

from hf_longctx.checkpoints.exporting.servers import FIXED_METHODS, served_methods
from hf_longctx.messages import InputError
from hf_longctx.models.config import BackboneConfig
from hf_longctx.models.extension import Extension, as_trained, set_extension

SHORTEST_TEACHER = 32
# A pair that turns fewer times than the first number in the trained length is slowed in full, and one that turns more
# often than the second stays as it is. The usual ramps slow too few pairs, which then disagree about a far distance.
_RAMPS = ((4.0, 32.0), (2.0, 16.0), (8.0, 64.0))
_BASE_POWERS = (1.3, 2.0, 2.8)  # of the factor of extension: from a little above NTK's base to ABF's published one


def recall_extensions(
    config: BackboneConfig, max_length: int | None, method: str | None, params: dict[str, Any] | None
) -> list[Extension]:
    """The extensions to try. There is none if the model is to keep the RoPE that it was trained with."""
    teacher, max_length = as_trained(config), max_length or config.context_length
    length = teacher.attended_length
    lifts_window = teacher.uses_rope and teacher.window_limit is not None and length < max_length
    if teacher.length_limit is None and not lifts_window:
        raise InputError("Recall training needs a model with RoPE in full attention, or a length beyond its window.")
    if method is not None and method not in FIXED_METHODS:
        raise InputError(f"Recall training gives stock weights, so its method is one of {', '.join(FIXED_METHODS)}.")
    if length < SHORTEST_TEACHER:
        raise InputError(f"Recall training needs a model that reads at least {SHORTEST_TEACHER} tokens.")
    if method is not None:
        return [{"max_length": max_length, "method": method, **(params or {})}]
    if params:
        raise InputError("method_params needs a method.")
    if max_length <= length < config.context_length and config.extension:
        raise InputError(f"This model has an untrained extension. Give a max_length above its own {length:,} tokens.")
    if max_length <= length:
        return []
    extensions = [{"max_length": max_length} | choice for choice in _choices(teacher, max_length / length)]
    return [extension for extension in extensions if _takes(config, extension)] or extensions[:1]  # which says why not


def practice_length(teacher: BackboneConfig) -> int:
    """The longest row that the teacher reads whole, and under one RoPE."""
    return min(teacher.attended_length, teacher.rope_fixed_up_to or teacher.context_length)


def _takes(config: BackboneConfig, extension: Extension) -> bool:
    """Whether the family's config can state the extension. PhiMoE's has no YaRN."""
    try:
        set_extension(copy.deepcopy(config), **extension)
    except InputError:
        return False
    return True


def _choices(teacher: BackboneConfig, factor: float) -> list[Extension]:
    rope = teacher.rope
    if rope["rope_type"] in FIXED_METHODS:  # it is scaled already, so it goes further the same way
        return [{"method": rope["rope_type"]}]
    served = ["abf"] if teacher.extension else served_methods(teacher)  # such a teacher has a larger base
    if "llama3" in served:
        return [{"method": "llama3", "low_freq_factor": low, "high_freq_factor": high} for low, high in _RAMPS]
    # llama.cpp reads no other ramp of YaRN than the usual one, so a larger base may do better.
    bases = [{"method": "abf", "rope_theta": rope["rope_theta"] * factor**power} for power in _BASE_POWERS]
    return [choice for choice in [{"method": "yarn"}, *bases] if choice["method"] in served] or [{"method": served[0]}]
