"""Takes the text model out of a checkpoint that also reads images or sound."""

from copy import deepcopy

from transformers import PreTrainedConfig

from hf_longctx.checkpoints.families.family import Weights, without
from hf_longctx.models.stock.config import refusal

# On text, these give the logits of their text model alone, and the tests hold them to that. Others may not: Mllama has
# layers that attend to the image, and PaliGemma lets a prompt see its own future.
MULTIMODAL = ("gemma3", "gemma4", "gemma4_unified", "mistral3")
_TEXT, _HEAD = "language_model.", "lm_head.weight"


def text_config(config: PreTrainedConfig) -> PreTrainedConfig:
    """The text model's config, with the settings that are stated only for the whole. Any other stays as it is."""
    if config.model_type not in MULTIMODAL:
        return config
    if getattr(config, "quantization_config", None):
        raise refusal(config.model_type, "its text model cannot be taken out of quantised weights")
    text = deepcopy(config.get_text_config())
    text.dtype, text.tie_word_embeddings = config.dtype or text.dtype, bool(config.tie_word_embeddings)
    return text


def text_model(config: PreTrainedConfig, weights: Weights) -> tuple[PreTrainedConfig, Weights]:
    """The config and the weights of the text model, named as in its own class."""
    others = {_part_of(name) for name in weights if _TEXT not in name and name != _HEAD}
    own = {name.replace(_TEXT, ""): tensor for name, tensor in without(weights, *sorted(others)).items()}
    text = text_config(config)
    if _HEAD in own:  # a stored head wins over a config that ties it, as in transformers
        text.tie_word_embeddings = False
    return text, own


def _part_of(name: str) -> str:
    """Such as `vision_tower.` or `model.audio_tower.`."""
    depth = 2 if name.startswith("model.") else 1
    return ".".join(name.split(".")[:depth]) + "."
