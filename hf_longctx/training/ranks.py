"""Shards a model with FSDP2, and hands batches around a group of ranks that share each row."""

import dataclasses

import torch.distributed as dist
from accelerate import Accelerator
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from transformers.modeling_layers import GradientCheckpointingLayer

from hf_longctx.messages import InputError


def shard(model: nn.Module, accelerator: Accelerator) -> None:
    """Shard the model by block. The embeddings and the head stay with the root, where the chunked loss reads them."""
    plugin, device = accelerator.state.fsdp_plugin, accelerator.device
    if plugin.fsdp_version != 2:
        raise InputError("These models are sharded with FSDP2. Remove version from fsdp_config.")
    if isinstance(model, FSDPModule):
        return
    policy = plugin.mixed_precision_policy or MixedPrecisionPolicy()
    options = {
        "mesh": dist.init_device_mesh(device.type, (dist.get_world_size(),)),
        "mp_policy": dataclasses.replace(policy, cast_forward_inputs=False),  # the residual stream may be float32
        "offload_policy": plugin.cpu_offload,
    }
    for block in [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]:
        fully_shard(block, reshard_after_forward=plugin.reshard_after_forward, **options)
    fully_shard(model, reshard_after_forward=False, **options)


def batches_of(group: dist.ProcessGroup, own: dict[str, Tensor]) -> list[dict[str, Tensor]]:
    """Give every rank the batches of all. The data and its order are then those of plain data parallelism."""
    batches = [own] * group.size()
    dist.all_gather_object(batches, {k: v.cpu() if isinstance(v, Tensor) else v for k, v in own.items()}, group)
    return batches
