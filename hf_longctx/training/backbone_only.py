"""Guards the functions that work inside the layers of our backbone."""

from transformers import PreTrainedModel

from hf_longctx.models.decoder import Decoder


def check_backbone(model: PreTrainedModel, function: str) -> None:
    """Refuse any model but a causal language model on our backbone, without an adapter."""
    Decoder(model).require_merged()
    Decoder(model).require("layers", function)
