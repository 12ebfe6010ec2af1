"""Qwen3-Next and the text models of Qwen3.5: Gated DeltaNet layers, and attention with a gate on its output."""

from dataclasses import replace

from transformers import PreTrainedConfig

from hf_longctx.checkpoints.families import experts, llama
from hf_longctx.checkpoints.families.family import Family, Fields, Weights, attention_period, same, without
from hf_longctx.checkpoints.families.recurrent import mamba
from hf_longctx.models.config import LongCtxHybridConfig

_FIELDS = llama.FIELDS | same("rope_parameters", "head_dim", "attention_bias")
_FIELDS |= {"delta_key_heads": "linear_num_key_heads", "delta_value_heads": "linear_num_value_heads"}
_FIELDS |= {"delta_key_dim": "linear_key_head_dim", "delta_value_dim": "linear_value_head_dim"}
_FIELDS |= {"delta_conv_kernel": "linear_conv_kernel_dim"}
_EXPERTS = experts.BALANCING | same("num_experts_per_tok")
_EXPERTS |= {"expert_size": "moe_intermediate_size", "shared_expert_size": "shared_expert_intermediate_size"}
_RENAMES = llama.RENAMES | {".deltanet.": ".linear_attn.", ".router.": ".gate."}


def _read(theirs: PreTrainedConfig) -> Fields:
    # The mrope settings share the pairs among an image's axes. For text, all axes have the token's position.
    rope = {name: value for name, value in theirs.rope_parameters.items() if not name.startswith("mrope_")}
    fields = {"rope_parameters": rope, "norm_type": "offset_rms", "qk_norm": True, "attention_gate": True}
    return mamba.read_mixers(theirs, "deltanet") | fields


def _read_moe(theirs: PreTrainedConfig) -> Fields:
    return _read(theirs) | {"num_experts": theirs.num_experts, "shared_expert_gate": True}


def _read_next(theirs: PreTrainedConfig) -> Fields:
    step = theirs.decoder_sparse_step
    routed = [i for i in range(step - 1, theirs.num_hidden_layers, step) if i not in theirs.mlp_only_layers]
    layers = experts.read_layers(theirs.num_experts, routed if theirs.num_experts else [])
    return _read(theirs) | layers | {"shared_expert_gate": True, "delta_fused_projections": True}


def _write(ours: LongCtxHybridConfig) -> Fields:
    rope = {"partial_rotary_factor": 1.0} | ours.rope  # theirs is a quarter by default
    return mamba.write_mixers(ours) | {"rope_parameters": rope}


def _write_moe(ours: LongCtxHybridConfig) -> Fields:
    return _write(ours) | {"num_experts": ours.num_experts} | ({} if ours.num_experts else experts.NO_BALANCING)


def _write_next(ours: LongCtxHybridConfig) -> Fields:
    routed = experts.routed_layers(ours)
    return _write_moe(ours) | {"mlp_only_layers": [i for i in range(ours.num_hidden_layers) if i not in routed]}


def _restate(config: Fields) -> None:
    full = [index for index, kind in enumerate(config["layer_types"]) if kind == "full_attention"]
    if period := attention_period(full, config["num_hidden_layers"]):
        config["full_attention_interval"] = period


def _tidy(weights: Weights) -> Weights:
    """Keep the text model. `mtp` is a head that guesses further tokens."""
    kept = without(weights, "mtp.", "visual.", "model.visual.")
    return experts.stack({name.replace("language_model.", ""): tensor for name, tensor in kept.items()})


QWEN3_5 = Family(
    "qwen3_5_text", LongCtxHybridConfig, _FIELDS, _RENAMES, _read, _write, _restate, tidy=_tidy, inside="qwen3_5"
)
QWEN3_5_MOE = replace(
    QWEN3_5,
    name="qwen3_5_moe_text",
    fields={ours: theirs for ours, theirs in _FIELDS.items() if ours != "intermediate_size"} | _EXPERTS,
    read=_read_moe,
    write=_write_moe,
    inside="qwen3_5_moe",
)
QWEN3_NEXT = replace(
    QWEN3_5,
    name="qwen3_next",
    fields=_FIELDS | _EXPERTS | {"router_normalized": "norm_topk_prob"},
    read=_read_next,
    write=_write_next,
    inside=None,
)
QWEN_HYBRIDS = (QWEN3_5.name, QWEN3_5_MOE.name, QWEN3_NEXT.name)
