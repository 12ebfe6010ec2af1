"""What a model can do, answered from its config alone."""

from typing import Literal, get_args

from transformers import PreTrainedConfig

from hf_longctx.messages import InputError
from hf_longctx.models.config import BackboneConfig
from hf_longctx.models.stock.config import StockConfig

# Of every model that `from_checkpoint` returns, on our backbone or as its stock class.
Common = Literal[
    "packing",  # exact packed rows, and a loss without full logits
    "sequence_parallel_size",
    "extension",  # `extend_context`, and the config's `context_length`, `length_limit` and `rope`
    "history",  # the config records its training runs, and saving writes a card
    "prefix_cache",  # `generate` goes on from a cache that holds the start of the prompt
]
# Of our backbone alone. Each needs the layers' states or their attention patterns.
OfBackbone = Literal[
    "chunk_size",
    "carry_state",
    "chunked_prefill",  # `prefill_chunk_size` under any RoPE and after a cached prefix
    "windows",  # a window, sinks or a RoPE of its own in any layer
    "self_extend",
    "layers",  # `config.layer_specs()`, `config.attention_pattern()` and `Decoder.backbone`
]
Feature = Common | OfBackbone


def supports(config: PreTrainedConfig | None, feature: Feature) -> bool:
    """Whether a model with this config has the feature."""
    if feature in get_args(Common):
        return isinstance(config, BackboneConfig | StockConfig)
    if feature in get_args(OfBackbone):
        return isinstance(config, BackboneConfig)
    raise KeyError(feature)


def require(config: PreTrainedConfig | None, feature: Feature, asked_by: str | None = None) -> None:
    """Refuse a model that lacks the feature. The message names `asked_by`, or else the feature."""
    if supports(config, feature):
        return
    if isinstance(config, StockConfig):
        raise config.lacks(asked_by or feature)
    kind = (
        f"a plain {config.model_type} model"
        if isinstance(config, PreTrainedConfig)
        else "this object, which is no model"
    )
    raise InputError(f"{asked_by or feature} cannot use {kind}. Convert it with from_checkpoint.")


def context_length(config: PreTrainedConfig) -> int | None:
    """The context length that any config states. A model without attention states none."""
    config = config.get_text_config()
    if supports(config, "extension"):
        return config.context_length if config.attention_layers else None
    return getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
