"""Granite 4 hybrid: Bamba's layers, with multipliers and a fused MLP, which is shared if there are experts."""

from transformers import PreTrainedConfig

from hf_longctx.checkpoints.families import experts, llama
from hf_longctx.checkpoints.families.family import Family, Fields, Weights, same
from hf_longctx.checkpoints.families.recurrent import bamba, mamba
from hf_longctx.models.config import LongCtxHybridConfig

_FIELDS = bamba.FIELDS | same("embedding_multiplier", "residual_multiplier")
_FIELDS |= {"attention_scale": "attention_multiplier"} | experts.BALANCING
_RENAMES = llama.RENAMES | {".mlp.router.": ".block_sparse_moe.router.", ".mlp.experts.": ".block_sparse_moe.experts."}
_RENAMES |= {".mamba2.": ".mamba.", ".mlp.shared_expert.": ".mlp.", ".mlp.down_proj.": ".shared_mlp.output_linear."}
_RENAMES |= dict.fromkeys((".mlp.gate_proj.", ".mlp.up_proj."), ".shared_mlp.input_linear.")
_IN_FILES = {"moe.input_linear.weight": "moe.experts.gate_up_proj", "moe.output_linear.weight": "moe.experts.down_proj"}
_IN_FILES |= {"moe.router.layer.": "moe.router."}


def _read_experts(theirs: PreTrainedConfig) -> Fields:
    if not theirs.num_local_experts:
        return {"intermediate_size": theirs.shared_intermediate_size}
    counts = {"num_experts": theirs.num_local_experts, "num_experts_per_tok": theirs.num_experts_per_tok}
    return counts | {"expert_size": theirs.intermediate_size, "shared_expert_size": theirs.shared_intermediate_size}


def _write_experts(ours: LongCtxHybridConfig) -> Fields:
    if not ours.num_experts:
        dense = {"shared_intermediate_size": ours.intermediate_size, "num_local_experts": 0, "num_experts_per_tok": 0}
        return dense | experts.NO_BALANCING
    counts = {"num_local_experts": ours.num_experts, "num_experts_per_tok": ours.num_experts_per_tok}
    return counts | {"intermediate_size": ours.expert_size, "shared_intermediate_size": ours.shared_expert_size}


def _read(theirs: PreTrainedConfig) -> Fields:
    return bamba.read_layers(theirs) | {
        **_read_experts(theirs),
        **llama.read_rope(theirs),
        "use_rope": theirs.position_embedding_type == "rope",
        "final_multiplier": 1 / theirs.logits_scaling,
    }


def _write(ours: LongCtxHybridConfig) -> Fields:
    return bamba.write_sizes(ours) | {
        **mamba.write_mixers(ours),
        **_write_experts(ours),
        "position_embedding_type": "rope" if ours.use_rope else "nope",
        "attention_multiplier": ours.attention_pattern(0).scale,
        "logits_scaling": 1 / ours.final_multiplier,
    }


def _restate(config: Fields) -> None:
    """The limits on the step stay as transformers 5 writes them, since MLX has other ones by default."""
    older_names = {"linear_attention": "mamba", "full_attention": "attention"}
    config["layer_types"] = [older_names.get(kind, kind) for kind in config["layer_types"]]
    # llama.cpp's converter keeps the RoPE of a hybrid only if it finds Bamba's name. Other readers take the first name.
    if config["position_embedding_type"] == "rope":
        config["architectures"] = ["GraniteMoeHybridForCausalLM", "BambaForCausalLM"]


def _tidy(weights: Weights) -> Weights:
    for old, new in _IN_FILES.items():
        weights = {name.replace(old, new): tensor for name, tensor in weights.items()}
    return weights


GRANITE = Family("granitemoehybrid", LongCtxHybridConfig, _FIELDS, _RENAMES, _read, _write, _restate, tidy=_tidy)
