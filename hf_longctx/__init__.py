"""Long context for Hugging Face transformers. Importing this registers the models with the Auto classes."""

import importlib
from typing import TYPE_CHECKING, Any

from hf_longctx import integrations, ops
from hf_longctx.checkpoints.exporting.export import to_stock
from hf_longctx.checkpoints.load import from_checkpoint
from hf_longctx.data.collate import PackingCollator
from hf_longctx.data.corpus import load_documents
from hf_longctx.data.pack import pack_dataset
from hf_longctx.messages import InputError
from hf_longctx.models.backbone import LongCtxHybridModel, LongCtxModel
from hf_longctx.models.causal_lm import LongCtxForCausalLM, LongCtxHybridForCausalLM
from hf_longctx.models.classifier import LongCtxForSequenceClassification, LongCtxHybridForSequenceClassification
from hf_longctx.models.config import LongCtxConfig, LongCtxHybridConfig
from hf_longctx.models.extension import extend_context
from hf_longctx.models.long_rows import CarriedState

if TYPE_CHECKING:
    from hf_longctx.inference.open_text import OpenText
    from hf_longctx.training.edits.lora import add_lora
    from hf_longctx.training.engine.arguments import LongCtxTrainingArguments
    from hf_longctx.training.engine.trainer import LongCtxTrainer
    from hf_longctx.training.hybrid.train import hybridize
    from hf_longctx.training.recall.train import train_recall
    from hf_longctx.training.windowing.choose import window_layers

__version__ = "0.2.0"
__all__ = [
    "CarriedState",
    "InputError",
    "LongCtxConfig",
    "LongCtxForCausalLM",
    "LongCtxForSequenceClassification",
    "LongCtxHybridConfig",
    "LongCtxHybridForCausalLM",
    "LongCtxHybridForSequenceClassification",
    "LongCtxHybridModel",
    "LongCtxModel",
    "LongCtxTrainer",
    "LongCtxTrainingArguments",
    "OpenText",
    "PackingCollator",
    "add_lora",
    "extend_context",
    "from_checkpoint",
    "hybridize",
    "load_documents",
    "ops",
    "pack_dataset",
    "to_stock",
    "train_recall",
    "window_layers",
]

# Trainer imports datasets and peft, which a process that only serves a model should not wait for.
_ON_FIRST_USE = {
    "LongCtxTrainer": "training.engine.trainer",
    "LongCtxTrainingArguments": "training.engine.arguments",
    "OpenText": "inference.open_text",
    "add_lora": "training.edits.lora",
    "hybridize": "training.hybrid.train",
    "train_recall": "training.recall.train",
    "window_layers": "training.windowing.choose",
}

integrations.register()


def __getattr__(name: str) -> Any:
    if name == "evaluation":
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_ON_FIRST_USE[name]}"), name)
