"""Context extension. A method only rewrites config fields, and the model reads them on every pass."""

from hf_longctx.models.extension.extend import Extension, extend_context, set_extension, untrained_method
from hf_longctx.models.extension.methods import (
    METHODS,
    TRAINED_LENGTH,
    Fields,
    Method,
    Plan,
    method_parameters,
    ramp_factors,
)
from hf_longctx.models.extension.record import (
    CHANGED_FIELDS,
    as_trained,
    awaits_training,
    extension_fields,
    fields_set,
    is_trained,
    note_training,
    original_fields,
    set_fields,
)
from hf_longctx.models.extension.start import make_plan, unscaled_length

__all__ = [
    "CHANGED_FIELDS",
    "METHODS",
    "TRAINED_LENGTH",
    "Extension",
    "Fields",
    "Method",
    "Plan",
    "as_trained",
    "awaits_training",
    "extend_context",
    "extension_fields",
    "fields_set",
    "is_trained",
    "make_plan",
    "method_parameters",
    "note_training",
    "original_fields",
    "ramp_factors",
    "set_extension",
    "set_fields",
    "unscaled_length",
    "untrained_method",
]
