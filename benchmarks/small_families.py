"""Small random models of any family, made from its default config by shrinking every size that it has."""

from copy import deepcopy

import torch
from transformers import (
    CONFIG_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)

from hf_longctx.checkpoints.text_model import MULTIMODAL
from hf_longctx.models.stock.config import full_attention_rope

VOCAB, TRAINED_LENGTH, WINDOW = 97, 32, 7
_SIZES = {
    VOCAB: "vocab_size vocab_size_per_layer_input",
    TRAINED_LENGTH: "max_position_embeddings original_max_position_embeddings",
    WINDOW: "sliding_window attention_chunk_size attention_window_size",
    2 * WINDOW: "local_attention",
    64: "hidden_size",
    24: "intermediate_size ffn_hidden_size ffn_dim intermediate_size_mlp dense_intermediate_size "
    "first_dense_intermediate_size mlp_only_intermediate_size",
    16: "head_dim global_head_dim kv_channels qk_head_dim moe_intermediate_size expert_ffn_hidden_size "
    "shared_intermediate_size shared_expert_intermediate_size shared_experts_intermediate_size kv_lora_rank "
    "q_lora_rank query_pre_attn_scalar floor_scale mamba_d_state mamba_chunk_size mamba_d_head mamba_d_ssm_head "
    "linear_key_head_dim linear_value_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim v_head_dim hidden_size_per_layer_input laurel_rank rotary_dim mamba_n_heads",
    4: "num_hidden_layers num_attention_heads num_experts n_routed_experts num_local_experts moe_num_experts "
    "linear_num_value_heads",
    2: "num_key_value_heads num_experts_per_tok moe_topk moe_k top_k_experts zero_expert_num max_window_layers "
    "num_layers linear_num_key_heads num_layers_per_stack num_kv_shared_layers",
    1: "n_shared_experts n_group topk_group first_k_dense_replace n_input_layers n_output_layers",
    0: "pad_token_id bos_token_id eos_token_id",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
# Sizes that a default config leaves open, though its model needs them.
_NEEDED = (
    "n_shared_experts",
    "num_experts_per_tok",
    "n_routed_experts",
    "n_group",
    "topk_group",
    "head_dim",
    "num_key_value_heads",
)
_DEEPSEEK_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0, "mscale": 1.0, "mscale_all_dim": 1.0}
_DEEPSEEK_YARN |= {"original_max_position_embeddings": TRAINED_LENGTH // 2}
_HUNYUAN_ROPE = {"rope_type": "dynamic", "rope_theta": 1e4, "alpha": 1000.0, "factor": 1.0}
# What a family's published checkpoints have, and its default config lacks. Layers that share keys are in `_SIZES`.
_AS_PUBLISHED: dict[str, dict[str, object]] = {
    "gemma4_text": {"use_double_wide_mlp": True},
    **{name: {"rope_parameters": _DEEPSEEK_YARN} for name in ("deepseek_v2", "deepseek_v3", "longcat_flash")},
    **{name: {"rope_parameters": _HUNYUAN_ROPE} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe")},
}
_SMALL_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_SMALL_VISION |= {"num_key_value_heads": 2, "mm_embed_dim": 16, "output_proj_dims": 16}


def small_config(family: str, **changes: object) -> PreTrainedConfig:
    if family in MULTIMODAL:
        return _small_multimodal(family, **changes)
    default = CONFIG_MAPPING[family]().to_dict()
    fields = {
        name: _SMALL[name]
        for name, value in default.items()
        if name in _SMALL and (name in _NEEDED or value is not None) and not isinstance(value, bool)
    }
    if "kv_lora_rank" in fields:  # latent attention has a key for each head, and rotates only a part of it
        fields |= {"num_key_value_heads": 4, "head_dim": 8}
    if len(kinds := sorted(set(default.get("layer_types") or ()))) == 2:  # the default's period may be longer
        fields["layer_types"] = kinds[::-1] * 2
    if default.get("mamba_d_ssm"):
        fields["mamba_d_ssm"] = 8 * 16
    if set(kinds) == {"linear_attention"}:  # transformers cannot generate with it
        fields["layer_types"] = ["linear_attention", "full_attention"] * 2
    if "attn_layer_indices" in default:
        fields["attn_layer_indices"] = [1]
    if (rope := default.get("rope_parameters") or {}).get("factor"):
        scaled = {"factor": 2.0, "original_max_position_embeddings": TRAINED_LENGTH // 2}
        fields["rope_parameters"] = rope | scaled
    if int(16 * full_attention_rope(rope).get("partial_rotary_factor", 1)) % 2:  # RoPE turns pairs of features
        fields["head_dim"] = 24
    fields |= deepcopy(_AS_PUBLISHED.get(family, {}))
    caps = {name: 2.0 for name, value in default.items() if name.endswith("softcapping") and value}
    return CONFIG_MAPPING[family](**fields | caps | {"initializer_range": 0.1} | changes)


def _small_multimodal(family: str, **changes: object) -> PreTrainedConfig:
    default = CONFIG_MAPPING[family]()
    vision = (default.vision_config or default.sub_configs["vision_config"]()).to_dict()
    vision |= {name: size for name, size in _SMALL_VISION.items() if name in vision}
    text = small_config(default.text_config.model_type)
    return CONFIG_MAPPING[family](text_config=text, vision_config=vision, **changes)


def small_model(family: str, **changes: object) -> PreTrainedModel:
    """A model with eager attention. Its norms and biases are random too, since ones and zeros would hide a mix-up."""
    config = small_config(family, **changes)
    auto = AutoModelForImageTextToText if family in MULTIMODAL else AutoModelForCausalLM
    with torch.device("meta"):
        if (size := auto.from_config(config).num_parameters()) > 20_000_000:
            raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = auto.from_config(config, attn_implementation="eager", dtype=torch.float32)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter) * (parameter.ndim == 1 or not parameter.any())
        # Gemma 4 leaves the scale of its scores to these norms. Weights of 1 would magnify rounding in every layer.
        for module in model.modules():
            if getattr(module, "scaling", None) == 1 and hasattr(module, "q_norm"):
                module.q_norm.weight *= module.head_dim**-0.5
    return model.eval()
