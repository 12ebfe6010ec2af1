"""What an adapter for a foreign family says. One adapter serves both directions."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig

from hf_longctx.messages import UnsupportedError, say_once
from hf_longctx.models.config import BackboneConfig

Fields = dict[str, Any]


def same(*names: str) -> dict[str, str]:
    return {name: name for name in names}


COMMON = same(
    *("vocab_size", "hidden_size", "num_hidden_layers", "tie_word_embeddings", "initializer_range", "use_cache"),
    *("pad_token_id", "bos_token_id", "eos_token_id"),
)


@dataclass(frozen=True)
class Family:
    name: str  # the foreign model_type
    config_class: type[BackboneConfig]
    fields: dict[str, str]  # our config field → theirs, where the value is copied as it is
    renames: dict[str, str]  # applied in order to our weight names, in which ".mixer." reads as its kind
    read: Callable[[Any], Fields] = lambda theirs: {}  # our other fields, from their config
    write: Callable[[Any], Fields] = lambda ours: {}  # their other fields, from our config
    reversed_fusions: tuple[str, ...] = ()  # their fused weights that hold our parts last to first

    def our_config(self, theirs: PreTrainedConfig) -> BackboneConfig:
        if getattr(theirs, "attention_dropout", 0):
            say_once(f"attention_dropout={theirs.attention_dropout} is ignored: training applies no dropout.")
        fields = {ours: getattr(theirs, name) for ours, name in self.fields.items()} | self.read(theirs)
        return self.config_class(**fields, source_family=self.name, dtype=theirs.dtype)

    def their_fields(self, ours: BackboneConfig) -> Fields:
        return {name: getattr(ours, field) for field, name in self.fields.items()} | self.write(ours)

    def weights(self, config: BackboneConfig) -> dict[str, dict[str, torch.Size]]:
        """Each of their weights, with the names and shapes of ours that it holds, stacked along its first axis."""
        with torch.device("meta"):
            shapes = {name: t.shape for name, t in AutoModelForCausalLM.from_config(config).state_dict().items()}
        parts = defaultdict(list)
        for ours, shape in shapes.items():
            name = ours
            if ".mixer." in name:
                name = name.replace(".mixer.", f".{config.mixers[int(name.split('.')[2])]}.")
            for old, new in self.renames.items():
                name = name.replace(old, new)
            parts[name].append((ours, shape))
        return {
            name: dict(found[::-1] if any(fused in name for fused in self.reversed_fusions) else found)
            for name, found in parts.items()
        }


def require(condition: object, feature: str) -> None:
    if not condition:
        raise UnsupportedError(f"This checkpoint uses {feature}, which hf_longctx does not support.")
