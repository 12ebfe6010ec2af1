"""The only module that knows which transformers version is installed."""

import dataclasses

from transformers import PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

CACHE_NAMES = ("cache", "past_key_values")  # 5.27 and 5.17. The models take either, on any version.

# The name that this version's `generate` passes, and that its output classes use.
CACHE = next(f.name for f in dataclasses.fields(CausalLMOutputWithPast) if f.name in CACHE_NAMES)

# The training argument. Where it has the newer name, the older one works but warns.
_RENAMED = hasattr(PreTrainedModel, "activation_checkpointing_enable")
CHECKPOINTING = "activation_checkpointing" if _RENAMED else "gradient_checkpointing"
