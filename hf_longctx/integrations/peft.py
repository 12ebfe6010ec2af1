"""Tells peft our default LoRA targets, and learns where peft saves an adapter of one of our models."""

import os
import sys
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from hf_longctx.models.config import CONFIGS
from hf_longctx.models.extension import note_training

LORA_TARGETS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down", "in", "x", "dt", "out")]
LORA_TARGETS += [f"in_proj_{name}" for name in ("qkv", "z", "b", "a", "qkvz", "ba")]  # Gated DeltaNet's

# Each is called with our model, inside peft's wrapper, and the folder, once peft has written an adapter there.
AFTER_ADAPTER_SAVE: list[Callable[[PreTrainedModel, Path], None]] = []


def register_targets() -> None:
    if constants := sys.modules.get("peft.utils.constants"):
        for model_type in CONFIGS:
            constants.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.setdefault(model_type, list(LORA_TARGETS))


def watch_adapters(model: PreTrainedModel) -> None:
    """Make the saving of each of the model's adapters end with `AFTER_ADAPTER_SAVE`.

    peft has no hook for this. It always reads the model's weights first, which calls this function, and it saves the
    adapter's config last. Only those config objects change, and no class of peft.
    """
    for config in getattr(model, "peft_config", {}).values():
        config.save_pretrained = _SaveConfig(config, model)


class _SaveConfig:
    """Stands in for one adapter config's `save_pretrained`."""

    def __init__(self, config: Any, model: PreTrainedModel | None = None) -> None:
        self.config = config
        self.model = weakref.ref(model) if model is not None else lambda: None

    def __reduce__(self) -> tuple[object, ...]:
        return _SaveConfig, (self.config,)  # a copy of the config belongs to no model yet

    def __call__(self, save_directory: str | os.PathLike, **kwargs: object) -> None:
        type(self.config).save_pretrained(self.config, save_directory, **kwargs)
        model = self.model()
        if model is not None and any(config is self.config for config in getattr(model, "peft_config", {}).values()):
            note_training(model)
            for finish in AFTER_ADAPTER_SAVE:
                finish(model, Path(save_directory))
