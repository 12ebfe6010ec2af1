"""Guards the functions that work inside the layers of our backbone."""

from hf_longctx.messages import InputError
from hf_longctx.models.causal_lm import CausalLM
from hf_longctx.models.stock.causal_lm import StockCausalLM
from hf_longctx.models.stock.config import needs_our_backbone


def check_backbone(model: object, function: str) -> None:
    """Refuse any model but a causal language model on our backbone, without an adapter."""
    if hasattr(model, "peft_config"):
        raise InputError("This model has an adapter. Merge it first, with merge_and_unload().")
    if isinstance(model, StockCausalLM):
        raise needs_our_backbone(function, model.config)
    if not isinstance(model, CausalLM):
        raise InputError(f"{function} cannot change a {type(model).__name__}. Convert it with from_checkpoint.")
