"""Checkpoints of the mamba_ssm package, which we read but do not write. Their configs leave out defaults."""

from transformers import PreTrainedConfig

from hf_longctx.checkpoints.families.family import Family, Fields, require
from hf_longctx.checkpoints.families.recurrent import mamba, mamba2
from hf_longctx.models.config import LongCtxHybridConfig

# Options that only affect initialisation or speed.
_HARMLESS = {"dt_min", "dt_max", "dt_init", "dt_scale", "dt_init_floor", "conv_init", "A_init_range", "chunk_size"}
_HARMLESS |= {"use_fast_path", "use_mem_eff_path", "sequence_parallel"}


def wrote(config: Fields) -> bool:
    """Whether this config.json is mamba_ssm's."""
    return "model_type" not in config and {"d_model", "n_layer"} <= config.keys()


def _read(theirs: PreTrainedConfig) -> Fields:
    kind, fields = _read_ssm(dict(getattr(theirs, "ssm_cfg", None) or {}), theirs.d_model)
    if attention := getattr(theirs, "attn_layer_idx", None) or []:
        fields |= _read_attention(dict(getattr(theirs, "attn_cfg", None) or {}), theirs.d_model)
    return fields | {
        "mixers": ["attention" if i in attention else kind for i in range(theirs.n_layer)],
        "hidden_size": theirs.d_model,
        "vocab_size": _round_up(getattr(theirs, "vocab_size", 50277), getattr(theirs, "pad_vocab_size_multiple", 8)),
        "intermediate_size": _round_up(getattr(theirs, "d_intermediate", 0), 128),
        "norm_type": "rms" if getattr(theirs, "rms_norm", True) else "layer",
        "residual_in_fp32": getattr(theirs, "residual_in_fp32", True),
        "tie_word_embeddings": getattr(theirs, "tie_embeddings", True),
    }


def _read_ssm(options: Fields, width: int) -> tuple[str, Fields]:
    layer = options.pop("layer", "Mamba1")
    require(layer in ("Mamba1", "Mamba2"), f"{layer} layers")
    fields = {
        "mamba_expand": options.pop("expand", 2),
        "mamba_conv_kernel": options.pop("d_conv", 4),
        "mamba_bias": options.pop("bias", False),
        "mamba_conv_bias": options.pop("conv_bias", True),
    }
    if layer == "Mamba1":
        rank = options.pop("dt_rank", "auto")
        fields |= {"mamba1_state_size": options.pop("d_state", 16), "mamba1_dt_rank": 0 if rank == "auto" else rank}
    else:
        fields |= mamba2.read_step_limits(options.pop("dt_limit", None)) | {
            "mamba2_state_size": options.pop("d_state", 128),
            "mamba2_head_dim": options.pop("headdim", 64),
            "mamba2_groups": options.pop("ngroups", 1),
        }
    usual = {"d_ssm": fields["mamba_expand"] * width, "rmsnorm": True, "norm_before_gate": False, "D_has_hdim": False}
    _refuse_the_rest("ssm_cfg", options, usual)
    return layer.lower(), fields


def _read_attention(options: Fields, width: int) -> Fields:
    require(options.pop("causal", False), "attention that is not causal (attn_cfg.causal)")
    heads = options.pop("num_heads")
    head_dim, rotated = options.pop("head_dim", None) or width // heads, options.pop("rotary_emb_dim", 0)
    rope = {"rope_theta": options.pop("rotary_emb_base", 10000.0)}
    if 0 < rotated < head_dim:  # transformers rounds head_dim × factor down
        exact = int(head_dim * (rotated / head_dim)) == rotated
        rope["partial_rotary_factor"] = (rotated if exact else rotated + 0.5) / head_dim
    fields = {
        "num_attention_heads": heads,
        "num_key_value_heads": options.pop("num_heads_kv", None) or heads,
        "head_dim": head_dim,
        "attention_bias": options.pop("qkv_proj_bias", True),
        "attention_output_bias": options.pop("out_proj_bias", True),
        "attention_scale": options.pop("softmax_scale", None),
        "attention_conv_kernel": options.pop("d_conv", 0),
        "use_rope": rotated > 0,
        "rope_parameters": rope,
    }
    _refuse_the_rest("attn_cfg", options, {"mlp_dim": 0, "rotary_emb_interleaved": False})
    return fields


def _refuse_the_rest(section: str, options: Fields, supported: Fields) -> None:
    for name, value in options.items():
        require(name in _HARMLESS or value is None or supported.get(name) == value, f"{section}.{name}={value!r}")


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


MAMBA_SSM = Family(
    "mamba_ssm",
    LongCtxHybridConfig,
    fields={},
    renames={
        **mamba.RENAMES,
        ".embeddings.": ".embedding.",
        **{f".attention.{name}_proj.": ".mixer.in_proj." for name in "qkv"},
        ".attention.o_proj.": ".mixer.out_proj.",
        ".attention.": ".mixer.",
        ".mlp_norm.": ".norm2.",
        **dict.fromkeys((".gate_proj.", ".up_proj."), ".fc1."),
        ".down_proj.": ".fc2.",
    },
    read=_read,
    reversed_fusions=(".fc1.",),
)
