"""How a foreign family maps to our models. One description serves both import and export."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig

from hf_longctx.messages import UnsupportedError, say_once
from hf_longctx.models.config import BackboneConfig

Fields = dict[str, Any]  # a config's values by name
Weights = dict[str, torch.Tensor]


def same(*names: str) -> dict[str, str]:
    return {name: name for name in names}


COMMON = same("vocab_size", "hidden_size", "num_hidden_layers", "tie_word_embeddings", "initializer_range")
COMMON |= same("use_cache", "pad_token_id", "bos_token_id", "eos_token_id")


@dataclass(frozen=True)
class Family:
    name: str  # the foreign model_type
    config_class: type[BackboneConfig]
    fields: dict[str, str]  # our config field → theirs, where the value is copied as it is
    renames: dict[str, str]  # applied in order to our weight names, in which ".mixer." reads as its kind
    read: Callable[[PreTrainedConfig], Fields]  # our other fields, from their config
    write: Callable[[PreTrainedConfig], Fields] = lambda ours: {}  # their other fields, from our config
    restate: Callable[[Fields], None] = lambda config: None  # edits an exported config.json for older readers
    aliases: dict[str, str] = field(default_factory=dict)  # older name of one of their weights → its name today
    reversed_fusions: tuple[str, ...] = ()  # their fused weights that hold our parts last to first
    without_lora: tuple[str, ...] = ()  # their linear layers on which peft refuses LoRA, or where it has no effect
    tidy: Callable[[Weights], Weights] = lambda weights: weights  # from their files' form to their loaded model's
    inside: str | None = None  # the model_type of a multimodal model whose text model this is

    def our_config(self, theirs: PreTrainedConfig) -> BackboneConfig:
        if getattr(theirs, "attention_dropout", 0):
            say_once(f"attention_dropout={theirs.attention_dropout} is ignored: training applies no dropout.")
        fields = {ours: getattr(theirs, name) for ours, name in self.fields.items()} | self.read(theirs)
        return self.config_class(**fields, source_family=self.name, dtype=theirs.dtype)

    def their_fields(self, ours: BackboneConfig) -> Fields:
        return {name: getattr(ours, our_name) for our_name, name in self.fields.items()} | self.write(ours)

    def their_name(self, name: str, config: BackboneConfig) -> str:
        """The name of their weight that holds ours."""
        if ".mixer." in name:
            name = name.replace(".mixer.", f".{config.mixers[int(name.split('.')[2])]}.")
        for old, new in self.renames.items():
            name = name.replace(old, new)
        return name

    def weights(self, config: BackboneConfig) -> dict[str, dict[str, torch.Size]]:
        """Each of their weights, with the names and shapes of ours that it holds, stacked along its first axis."""
        with torch.device("meta"):
            ours = AutoModelForCausalLM.from_config(config).state_dict()
        parts = defaultdict(list)
        for name, tensor in ours.items():
            parts[self.their_name(name, config)].append((name, tensor.shape))
        return {
            name: dict(found[::-1] if any(fused in name for fused in self.reversed_fusions) else found)
            for name, found in parts.items()
        }


def without(weights: Weights, *prefixes: str) -> Weights:
    """Leave out the parts of a checkpoint that its language model does not use, and say so."""
    if found := [prefix for prefix in prefixes if any(name.startswith(prefix) for name in weights)]:
        say_once(f"Only the language model is read. These weights are left out: {', '.join(f'{p}*' for p in found)}")
    return {name: tensor for name, tensor in weights.items() if not name.startswith(prefixes)}


def attention_period(full_layers: list[int], layers: int) -> int | None:
    """The number n for which every nth layer has full attention and no other has, if there is one."""
    period = full_layers[0] + 1 if full_layers else layers + 1
    return period if full_layers == list(range(period - 1, layers, period)) else None


def require(condition: object, feature: str) -> None:
    if not condition:
        raise UnsupportedError(f"This checkpoint uses {feature}, which hf_longctx does not support.")
