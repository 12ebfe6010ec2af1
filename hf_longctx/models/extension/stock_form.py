"""States an extension as a stock family's config reads it."""

import contextlib
import math

from hf_longctx.messages import InputError
from hf_longctx.models.extension.methods import TRAINED_LENGTH, Fields, Plan, ramp_factors
from hf_longctx.models.stock.config import FULL, StockConfig, full_attention_rope, rope_as_read


def in_stock_form(config: StockConfig, changes: Fields) -> Fields:
    """Put the new RoPE where the family keeps that of its full attention, in a form that the family reads back."""
    rope, by_layer = changes["rope_parameters"], FULL in config.rope_parameters
    if by_layer and FULL not in config.layer_types:
        raise InputError("Every layer of this model has a window, with a RoPE that no extension changes.")
    forms = [rope]
    if rope["rope_type"] == "yarn":
        forms.append(_as_longrope(rope, config.rotary_dim, changes["max_position_embeddings"]))
    for form in forms:
        stored = changes | {"rope_parameters": config.rope_parameters | {FULL: form} if by_layer else form}
        if hasattr(config, TRAINED_LENGTH) and TRAINED_LENGTH in form:  # Phi's configs state it apart, and that wins
            stored[TRAINED_LENGTH] = form[TRAINED_LENGTH]
        with contextlib.suppress(InputError):
            if form.items() <= full_attention_rope(rope_as_read(config.to_dict() | stored)).items():
                return stored
    raise InputError(f"The config of {config.model_type} takes no {rope['rope_type']} scaling. Try another method.")


def _as_longrope(yarn: Fields, dim: int, max_length: int) -> Fields:
    """YaRN's frequencies as a divisor for each pair, at every length. Phi-3 takes no other kind of scaling.

    The attention factor is LongRoPE's, which servers derive from the two lengths whatever the config says.
    """
    factor, length = yarn["factor"], yarn[TRAINED_LENGTH]
    turns = yarn.get("beta_fast", 32), yarn.get("beta_slow", 1)
    divisors = ramp_factors(Plan(length, round(length * factor), yarn["rope_theta"], dim), turns)
    form = {name: value for name, value in yarn.items() if not name.startswith("beta_")}
    form |= {"rope_type": "longrope", "short_factor": divisors, "long_factor": list(divisors)}
    return form if math.isclose(factor, max_length / length) else form | {"factor": max_length / length}
