"""transformers' Mamba."""

from transformers import PreTrainedConfig

from hf_longctx.checkpoints.families.family import COMMON, Family, Fields, require, same
from hf_longctx.models.config import LongCtxHybridConfig

FIELDS = COMMON | same("residual_in_fp32") | {"norm_eps": "layer_norm_epsilon", "mamba_expand": "expand"}
FIELDS |= {"mamba_conv_kernel": "conv_kernel", "mamba_bias": "use_bias", "mamba_conv_bias": "use_conv_bias"}
RENAMES = {
    "model.embed_tokens.": "backbone.embeddings.",
    "model.norm.": "backbone.norm_f.",
    "model.layers.": "backbone.layers.",
    ".mixer_norm.": ".norm.",
    ".mamba1.": ".mixer.",
    ".mamba2.": ".mixer.",
}


def require_silu(activation: str) -> None:
    require(activation in ("silu", "swish"), f"hidden_act={activation!r} in its recurrent layers")


def read_channels(channels: int, theirs: PreTrainedConfig) -> Fields:
    """Read a number of Mamba channels that their config states outright. Ours rounds `mamba_expand` × width down."""
    width = theirs.hidden_size
    if channels % width == 0:
        return {"mamba_expand": channels // width}
    return {"mamba_expand": (channels if int(channels / width * width) == channels else channels + 0.5) / width}


def write_mixers(ours: LongCtxHybridConfig) -> Fields:
    return {"layer_types": ["full_attention" if kind == "attention" else "linear_attention" for kind in ours.mixers]}


def read_mixers(theirs: PreTrainedConfig, kind: str = "mamba1") -> Fields:
    """Read each layer's mixer: attention where the config says so, and otherwise one of this kind."""
    require_silu(theirs.hidden_act)
    layers = getattr(theirs, "layer_types", None) or [kind]
    return {"mixers": ["attention" if layer == "full_attention" else kind for layer in layers]}


MAMBA = Family(
    "mamba",
    LongCtxHybridConfig,
    FIELDS | {"mamba1_state_size": "state_size", "mamba1_dt_rank": "time_step_rank"},
    RENAMES,
    # The stock model goes by intermediate_size, which Falcon-Mamba's published `expand` contradicts.
    lambda theirs: read_mixers(theirs) | read_channels(theirs.intermediate_size, theirs),
    aliases={"backbone.embedding.weight": "backbone.embeddings.weight"},  # in early conversions
    without_lora=("dt_proj", "out_proj"),
)
