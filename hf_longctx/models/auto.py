"""Registers both families with transformers' Auto classes."""

from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

from hf_longctx.models.backbone import LongCtxHybridModel, LongCtxModel
from hf_longctx.models.causal_lm import LongCtxForCausalLM, LongCtxHybridForCausalLM
from hf_longctx.models.classifier import LongCtxForSequenceClassification, LongCtxHybridForSequenceClassification
from hf_longctx.models.config import LongCtxConfig, LongCtxHybridConfig

_AUTO_CLASSES = (AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification)
_FAMILIES = {
    LongCtxConfig: (LongCtxModel, LongCtxForCausalLM, LongCtxForSequenceClassification),
    LongCtxHybridConfig: (LongCtxHybridModel, LongCtxHybridForCausalLM, LongCtxHybridForSequenceClassification),
}
CONFIGS: dict[str, type[LongCtxConfig | LongCtxHybridConfig]] = {config.model_type: config for config in _FAMILIES}


def register() -> None:
    for config, models in _FAMILIES.items():
        AutoConfig.register(config.model_type, config, exist_ok=True)
        for auto, model in zip(_AUTO_CLASSES, models):
            auto.register(config, model, exist_ok=True)
