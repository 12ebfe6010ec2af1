"""Registers the models with transformers' Auto classes, and their default LoRA targets with peft."""

import sys
from importlib.abc import MetaPathFinder

import transformers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

from hf_longctx.models.backbone import LongCtxHybridModel, LongCtxModel
from hf_longctx.models.causal_lm import LongCtxForCausalLM, LongCtxHybridForCausalLM
from hf_longctx.models.classifier import LongCtxForSequenceClassification, LongCtxHybridForSequenceClassification
from hf_longctx.models.config import LongCtxConfig, LongCtxHybridConfig

_AUTO_CLASSES = (AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification)
_CLASSES = {
    LongCtxConfig: (LongCtxModel, LongCtxForCausalLM, LongCtxForSequenceClassification),
    LongCtxHybridConfig: (LongCtxHybridModel, LongCtxHybridForCausalLM, LongCtxHybridForSequenceClassification),
}
CONFIGS: dict[str, type[LongCtxConfig | LongCtxHybridConfig]] = {config.model_type: config for config in _CLASSES}
LORA_TARGETS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down", "in", "x", "dt", "out")]
LORA_TARGETS += [f"in_proj_{name}" for name in ("qkv", "z", "b", "a", "qkvz", "ba")]  # Gated DeltaNet's


def register() -> None:
    for config, models in _CLASSES.items():
        AutoConfig.register(config.model_type, config, exist_ok=True)
        for auto, model in zip(_AUTO_CLASSES, models):
            auto.register(config, model, exist_ok=True)
            _add_name(model)
    _register_with_peft()
    sys.meta_path.insert(0, _PeftWatcher())


def _add_name(model: type) -> None:
    """Add a class to transformers' own names, where `transformers serve` looks for a config's architecture.

    transformers replaces its module once while it loads, and the server may hold the earlier one.
    """
    server = sys.modules.get("transformers.cli.serving.model_manager")
    for module in (transformers, getattr(server, "transformers", transformers)):
        setattr(module, model.__name__, model)


def _register_with_peft() -> None:
    if constants := sys.modules.get("peft.utils.constants"):
        for model_type in CONFIGS:
            constants.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.setdefault(model_type, list(LORA_TARGETS))


class _PeftWatcher(MetaPathFinder):
    """Registers if peft is imported later, so that nobody else waits for it to load. It finds no module itself."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "peft.tuners.lora.model":  # peft has made its table by then
            _register_with_peft()
