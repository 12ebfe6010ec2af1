"""Registers the models with transformers' Auto classes, and in the tables where it looks classes up by name."""

import sys

import transformers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from hf_longctx.models.backbone import LongCtxHybridModel, LongCtxModel
from hf_longctx.models.causal_lm import LongCtxForCausalLM, LongCtxHybridForCausalLM
from hf_longctx.models.classifier import LongCtxForSequenceClassification, LongCtxHybridForSequenceClassification
from hf_longctx.models.config import LongCtxConfig, LongCtxHybridConfig

_AUTO_CLASSES = (AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification)
_CLASSES = {
    LongCtxConfig: (LongCtxModel, LongCtxForCausalLM, LongCtxForSequenceClassification),
    LongCtxHybridConfig: (LongCtxHybridModel, LongCtxHybridForCausalLM, LongCtxHybridForSequenceClassification),
}


def register() -> None:
    for config, models in _CLASSES.items():
        AutoConfig.register(config.model_type, config, exist_ok=True)
        for auto, model in zip(_AUTO_CLASSES, models):
            auto.register(config, model, exist_ok=True)
            _add_name(model)
            if auto is AutoModelForCausalLM:  # under label smoothing, `Trainer` shifts the labels only for these names
                MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type] = model.__name__


def _add_name(model: type) -> None:
    """Add a class to transformers' own names, where `transformers serve` looks for a config's architecture.

    transformers replaces its module once while it loads, and the server may hold the earlier one.
    """
    server = sys.modules.get("transformers.cli.serving.model_manager")
    for module in (transformers, getattr(server, "transformers", transformers)):
        setattr(module, model.__name__, model)
