"""Puts a model into another form that computes the same, where that is the form that servers read."""

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from hf_longctx.checkpoints.families.family import Fields, Weights
from hf_longctx.checkpoints.families.recurrent.qwen_delta import QWEN_HYBRIDS

# MLX knows these text models only by the name of the multimodal model around them.
_MLX_NAMES = {"qwen3_5_text": "qwen3_5"}
_OF_THE_WHOLE = ("architectures", "tie_word_embeddings", "dtype", "bos_token_id", "eos_token_id", "pad_token_id")
# llama.cpp's converter takes these to rotate a quarter of each head, unless it finds another share.
_QUARTER_ROTATED = QWEN_HYBRIDS


def wants_own_form(server: str, family: str, config: PreTrainedConfig) -> bool:
    """Whether the server reads this model only in a form that others are better without."""
    if server == "mlx":
        return family in (*_MLX_NAMES, "falcon_h1")
    if server == "llama.cpp" and family == "phi3":
        return config.rope_parameters["rope_type"] == "longrope"
    if server == "llama.cpp" and family in _QUARTER_ROTATED:
        return config.rope_parameters.get("partial_rotary_factor", 1) != 0.25
    return server == "llama.cpp" and family == "falcon_h1" and config.tie_word_embeddings


def untie_for_llama_cpp(model: PreTrainedModel) -> None:
    """Give Falcon-H1 a head of its own. The converter folds one multiplier into the head and another into the table."""
    if model.config.model_type == "falcon_h1" and model.config.tie_word_embeddings:
        model.config.tie_word_embeddings = False
        model.lm_head.weight = nn.Parameter(model.lm_head.weight.detach().clone())


def repeat_rope_for_llama_cpp(config: Fields) -> None:
    """Edit a config.json, so that the converter finds Phi-3's scaling, and the share of a head that Qwen3.5 rotates.

    It looks for their older names in the config as transformers has read it, and transformers 5 removes those.
    What stands under `lm_config` comes through as it is, and the converter adds it to the other fields.
    """
    if config["model_type"] == "phi3" and config.get("rope_scaling"):
        config["lm_config"] = {"rope_scaling": config["rope_scaling"]}
    elif config["model_type"] in _QUARTER_ROTATED:
        config["lm_config"] = {"partial_rotary_factor": config["rope_parameters"]["partial_rotary_factor"]}


@torch.no_grad()
def fold_multipliers_for_mlx(model: PreTrainedModel) -> None:
    """Put two of Falcon-H1's multipliers into its weights. MLX drops the keys' one, and the input's for the values."""
    config = model.config
    if config.model_type != "falcon_h1":
        return
    for layer in model.model.layers:
        attention = layer.self_attn
        for projection in (attention.q_proj, attention.k_proj, attention.v_proj):
            projection.weight.data = projection.weight * config.attention_in_multiplier
        for parameter in attention.k_proj.parameters():
            parameter.data = parameter * config.key_multiplier
        layer.attention_in_multiplier = attention.key_multiplier = 1.0
    config.attention_in_multiplier = config.key_multiplier = 1.0


def name_as_mistral(config: Fields) -> None:
    """Edit a config.json, so that a Ministral has the names that servers know. `layer_types` still tells it apart."""
    if config["model_type"] == "ministral":
        config.update(model_type="mistral", architectures=["MistralForCausalLM"])


def name_for_mlx(config: Fields) -> None:
    """Edit a config.json, so that it describes a multimodal model of which only the text model is stored."""
    if name := _MLX_NAMES.get(config["model_type"]):
        text = dict(config)
        config.clear()
        config.update({field: text[field] for field in _OF_THE_WHOLE if field in text})
        config.update(model_type=name, text_config=text)


def fold_attention_factor(config: PreTrainedConfig, weights: Weights) -> None:
    """Give Phi-3 the attention factor that servers derive from its two lengths, and put the rest into its queries.

    The factor multiplies the rotated features of both queries and keys, so the queries alone take its square.
    """
    rope = config.rope_parameters
    if config.model_type != "phi3" or rope["rope_type"] != "longrope":
        return
    _, trained = ROPE_INIT_FUNCTIONS["longrope"](config)
    config.rope_parameters = {name: value for name, value in rope.items() if name not in ("factor", "attention_factor")}
    frequencies, derived = ROPE_INIT_FUNCTIONS["longrope"](config)
    if trained == derived:
        return
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    for name in [name for name in weights if name.endswith("qkv_proj.weight")]:
        heads = weights[name].unflatten(0, (-1, head_size)).clone()  # the queries' heads come first
        heads[: config.num_attention_heads, : 2 * len(frequencies)] *= (trained / derived) ** 2
        weights[name] = heads.flatten(0, 1)
