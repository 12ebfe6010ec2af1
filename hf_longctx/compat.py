"""Holds what differs between versions of transformers, and what relies on the insides of other libraries."""

import dataclasses
import re
from typing import Any

from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin, PartialState
from transformers import PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

CACHE_NAMES = ("cache", "past_key_values")  # 5.27 and 5.17. The models take either, on any version.

# The name that this version's `generate` passes, and that its output classes use.
CACHE = next(f.name for f in dataclasses.fields(CausalLMOutputWithPast) if f.name in CACHE_NAMES)

# The training argument. Where it has the newer name, the older one works but warns.
_RENAMED = hasattr(PreTrainedModel, "activation_checkpointing_enable")
CHECKPOINTING = "activation_checkpointing" if _RENAMED else "gradient_checkpointing"


def without_hub_kernels(options: dict[str, Any]) -> dict[str, Any]:
    """The options of `from_pretrained`, with the Hub's kernels off unless they are asked for.

    transformers 5.27 would fetch and run them on a GPU, and fail to load a local folder if it cannot reach the Hub.
    """
    return options if options.get("kernel_config") else {"use_kernels": False} | options


def fingerprint_of(data: object) -> object:
    """Return the name under which datasets caches a `Dataset`, and any other data as it is."""
    return getattr(data, "_fingerprint", data)


def is_disk_fault(error: Exception) -> bool:
    """Whether reading or writing a file failed. safetensors, tokenizers and `torch.save` raise no `OSError` then."""
    return bool(re.search(r"\(os error \d+\)|unexpected pos \d+ vs|PytorchStreamWriter failed", str(error)))


def enable_cpu_fsdp(accelerator: Accelerator, plugin_args: dict[str, object]) -> None:
    """Switch accelerate to FSDP on CPU ranks. It would silently run DDP there, though FSDP2 itself works."""
    if accelerator.distributed_type == DistributedType.MULTI_CPU:
        accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(**plugin_args)
        if accelerator.mixed_precision != "no":
            accelerator.state.fsdp_plugin.set_mixed_precision(accelerator.mixed_precision)
        accelerator.state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
