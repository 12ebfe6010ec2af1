"""Lists the RoPEs that recall training chooses from. They all have one method, which the family's servers apply."""

from typing import Any

from hf_longctx.checkpoints.exporting.servers import FIXED_METHODS, served_methods
from hf_longctx.messages import InputError
from hf_longctx.models.config import BackboneConfig
from hf_longctx.models.extension import as_trained

Extension = dict[str, Any]  # the arguments of `extend_context`

SHORTEST_TEACHER = 32
# A pair that turns fewer times than the first number in the trained length is slowed in full, and one that turns more
# often than the second stays as it is. The usual ramps slow too few pairs, which then disagree about a far distance.
_RAMPS = ((4.0, 32.0), (2.0, 16.0), (8.0, 64.0), (2.0, 64.0))
_BASE_POWERS = (2.0, 2.8, 3.6)  # of the factor of extension. The middle one gives ABF's published base.


def recall_extensions(
    config: BackboneConfig, max_length: int | None, method: str | None, params: dict[str, Any] | None
) -> list[Extension]:
    """The extensions to try. There is none if the model is to keep the RoPE that it was trained with."""
    if config.length_limit is None and not (config.extension and as_trained(config).length_limit):
        raise InputError("Recall training needs a model with RoPE in attention that has no sliding window.")
    if method is not None and method not in FIXED_METHODS:
        raise InputError(f"Recall training gives stock weights, so its method is one of {', '.join(FIXED_METHODS)}.")
    teacher, max_length = as_trained(config), max_length or config.context_length
    length = teacher.context_length
    if length < SHORTEST_TEACHER:
        raise InputError(f"Recall training needs a model that reads at least {SHORTEST_TEACHER} tokens.")
    if method is not None:
        return [{"max_length": max_length, "method": method, **(params or {})}]
    if params:
        raise InputError("method_params needs a method.")
    if max_length == length and teacher.extension:
        return []
    if max_length <= length:
        raise InputError(f"Recall training needs a max_length above the model's {length:,} tokens.")
    return [{"max_length": max_length} | choice for choice in _choices(teacher, max_length / length)]


def _choices(teacher: BackboneConfig, factor: float) -> list[Extension]:
    rope = teacher.rope
    if rope["rope_type"] in FIXED_METHODS:  # it is scaled already, so it goes further the same way
        return [{"method": rope["rope_type"]}]
    method = "abf" if teacher.extension else served_methods(teacher)[0]  # such a teacher has a larger base
    if method == "llama3":
        return [{"method": method, "low_freq_factor": low, "high_freq_factor": high} for low, high in _RAMPS]
    if method == "abf":
        return [{"method": method, "rope_theta": rope["rope_theta"] * factor**power} for power in _BASE_POWERS]
    return [{"method": method}]  # llama.cpp reads no other ramp of YaRN than the usual one
