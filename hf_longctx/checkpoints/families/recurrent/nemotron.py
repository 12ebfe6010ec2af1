"""Nemotron-H: each layer is one of Mamba-2, attention without RoPE, an MLP without a gate, or experts."""

from transformers import PreTrainedConfig

from hf_longctx.checkpoints.families import experts
from hf_longctx.checkpoints.families.family import COMMON, Family, Fields, Weights, require, same, without
from hf_longctx.checkpoints.families.recurrent import mamba, mamba2
from hf_longctx.models.config import LongCtxHybridConfig

_FIELDS = COMMON | same("num_attention_heads", "num_key_value_heads", "head_dim", "max_position_embeddings")
_FIELDS |= same("intermediate_size", "mlp_bias", "residual_in_fp32", "num_experts_per_tok") | {
    "norm_eps": "layer_norm_epsilon",
    "hidden_act": "mlp_hidden_act",
    "mamba_conv_kernel": "conv_kernel",
    "mamba_bias": "use_bias",
    "mamba_conv_bias": "use_conv_bias",
    "mamba2_state_size": "ssm_state_size",
    "mamba2_head_dim": "mamba_head_dim",
    "mamba2_groups": "n_groups",
    "expert_size": "moe_intermediate_size",
    "shared_expert_size": "moe_shared_expert_intermediate_size",
    "router_normalized": "norm_topk_prob",
    "router_multiplier": "routed_scaling_factor",
}
_RENAMES = {"model.embed_tokens.": "model.embeddings.", "model.norm.": "model.norm_f."}
_RENAMES |= dict.fromkeys((".mixer_norm.", ".mlp_norm."), ".norm.")
_RENAMES |= dict.fromkeys((".mamba2.", ".attention.", ".mlp."), ".mixer.")
_RENAMES |= {".router.": ".gate.", ".choice_bias": ".e_score_correction_bias"}
_RENAMES |= {".shared_expert.": ".shared_experts."}
_RENAMES |= {".narrow_proj.": ".fc1_latent_proj.", ".widen_proj.": ".fc2_latent_proj."}
_MIXERS = {"M": "mamba2", "*": "attention", "-": "none", "E": "none"}  # by the letters of their layer pattern


def _read(theirs: PreTrainedConfig) -> Fields:
    mamba.require_silu(theirs.mamba_hidden_act)
    pattern = theirs.hybrid_override_pattern
    dense, routed = ([i for i, letter in enumerate(pattern) if letter == kind] for kind in "-E")
    require(not routed or theirs.topk_group >= theirs.n_group, f"routing among groups (n_group={theirs.n_group})")
    return {
        "mixers": [_MIXERS[letter] for letter in pattern],
        "mlp_layers": dense,
        "mlp_gated": False,
        "use_rope": False,
        "router_type": "sigmoid",
        "balance_experts": False,  # the stock model has no such loss
        "expert_input_size": theirs.moe_latent_size or 0,
        **experts.read_layers(theirs.n_routed_experts, routed),
        **mamba.read_channels(theirs.mamba_num_heads * theirs.mamba_head_dim, theirs),
        **mamba2.read_step_limits(theirs.time_step_limit),
    }


def _write(ours: LongCtxHybridConfig) -> Fields:
    routed, letters = experts.routed_layers(ours), {"attention": "*", "none": "-"}
    pattern = ["E" if i in routed else letters.get(kind, "M") for i, kind in enumerate(ours.mixers)]
    fields = {"hybrid_override_pattern": "".join(pattern), "moe_latent_size": ours.expert_input_size or None}
    fields |= {"n_routed_experts": ours.num_experts} if routed else {}
    return fields | mamba2.write_step_limits(ours) | {"mamba_num_heads": ours.mamba_channels // ours.mamba2_head_dim}


def _restate(config: Fields) -> None:
    mamba2.restate_step_limits(config)
    if "layers_block_type" not in config:  # it is restated already
        return
    letters = {"linear_attention": "M", "mamba": "M", "full_attention": "*", "attention": "*", "mlp": "-", "moe": "E"}
    pattern = "".join(letters[kind] for kind in config.pop("layers_block_type"))
    config |= {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}


def _tidy(weights: Weights) -> Weights:
    return experts.stack({name.replace("backbone.", "model."): t for name, t in without(weights, "mtp.").items()})


NEMOTRON_H = Family(
    "nemotron_h",
    LongCtxHybridConfig,
    _FIELDS,
    _RENAMES,
    _read,
    _write,
    _restate,
    without_lora=("out_proj",),
    tidy=_tidy,
)
