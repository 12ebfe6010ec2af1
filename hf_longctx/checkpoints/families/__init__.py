"""The table of foreign families, and the conversion of their configs to ours."""

from copy import deepcopy

from transformers import CONFIG_MAPPING, PreTrainedConfig

from hf_longctx.checkpoints.families import llama, mistral, qwen
from hf_longctx.checkpoints.families.family import Family, Fields, require
from hf_longctx.checkpoints.families.recurrent import (
    bamba,
    falcon,
    granite,
    jamba,
    lfm,
    mamba,
    mamba2,
    mamba_ssm,
    nemotron,
    qwen_delta,
)
from hf_longctx.messages import UnsupportedError
from hf_longctx.models.config import CONFIGS, BackboneConfig

# The families of stock transformers, by `model_type`. A new model is exported to the first one that fits.
FAMILIES = {
    family.name: family
    for family in (
        *(llama.LLAMA, mistral.MISTRAL, qwen.QWEN2, qwen.QWEN3),
        *(mamba.MAMBA, mamba2.MAMBA2, jamba.JAMBA, bamba.BAMBA, granite.GRANITE),
        *(qwen_delta.QWEN3_5, qwen_delta.QWEN3_5_MOE, qwen_delta.QWEN3_NEXT),
        *(nemotron.NEMOTRON_H, falcon.FALCON_H1, falcon.FALCON_MAMBA, lfm.LFM2),
    )
}
# The multimodal models whose text model is of one of those families.
_AROUND = {family.inside: family for family in FAMILIES.values() if family.inside}


def reads(model_type: object) -> bool:
    """Whether stock checkpoints of this type have a form of ours."""
    return model_type in FAMILIES or model_type in _AROUND


def convert_config(theirs: PreTrainedConfig | Fields) -> tuple[Family | None, BackboneConfig]:
    """Convert a config, or the contents of a config.json, to ours. The family is None if it is ours already."""
    if isinstance(theirs, dict) and mamba_ssm.wrote(theirs):
        return mamba_ssm.MAMBA_SSM, mamba_ssm.MAMBA_SSM.our_config(PreTrainedConfig(**theirs))
    name = theirs.get("model_type") if isinstance(theirs, dict) else theirs.model_type
    if not reads(name) and name not in CONFIGS:
        supported = ", ".join([*FAMILIES, mamba_ssm.MAMBA_SSM.name])
        raise UnsupportedError(f"The architecture {name!r} is not supported. Supported: {supported}.")
    config = CONFIG_MAPPING[name].from_dict(theirs) if isinstance(theirs, dict) else deepcopy(theirs)
    if isinstance(config, BackboneConfig):
        return None, config
    quantised = getattr(config, "quantization_config", None)
    require(not quantised, "stored quantisation (give the unquantised one and a quantization_config)")
    if name in _AROUND:
        return _AROUND[name], _AROUND[name].our_config(_text_config(config))
    return FAMILIES[str(name)], FAMILIES[str(name)].our_config(config)


def _text_config(whole: PreTrainedConfig) -> PreTrainedConfig:
    """The text model's config, with the settings that may be stated only for the whole."""
    text = whole.get_text_config()
    text.dtype = whole.dtype or text.dtype
    text.tie_word_embeddings = text.tie_word_embeddings or whole.tie_word_embeddings
    return text
