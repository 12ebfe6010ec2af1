"""What the trainer does on several ranks: sharding with FSDP2, and groups that share each row."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin, PartialState
from torch import nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from hf_longctx.layers.block import Block
from hf_longctx.messages import InputError


def enable_cpu_fsdp(accelerator: Accelerator, plugin_args: dict[str, Any]) -> None:
    """On CPUs, accelerate passes over a request for FSDP and runs DDP. FSDP2 itself works there."""
    if accelerator.distributed_type == DistributedType.MULTI_CPU:
        accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(**plugin_args)
        if accelerator.mixed_precision != "no":
            accelerator.state.fsdp_plugin.set_mixed_precision(accelerator.mixed_precision)
        accelerator.state.distributed_type = PartialState().distributed_type = DistributedType.FSDP


def shard(model: nn.Module, accelerator: Accelerator) -> None:
    """Each block is a unit. The embeddings and the head stay with the root, since the loss reads the head in chunks."""
    plugin, device = accelerator.state.fsdp_plugin, accelerator.device
    accelerator.prepare = functools.partial(_prepare, accelerator.prepare)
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
    for block in [module for module in model.modules() if isinstance(module, Block)]:
        fully_shard(block, reshard_after_forward=plugin.reshard_after_forward, **options)
    fully_shard(model, reshard_after_forward=False, **options)


def _prepare(prepare: Callable[..., Any], *objects: Any, **options: Any) -> Any:
    """accelerate swaps an optimizer's parameters for sharded ones by their addresses, which all empty shards share.
    Ours are sharded already, so they are put back."""
    optimizers = [item for item in objects if isinstance(item, torch.optim.Optimizer)]
    kept = [list(group["params"]) for optimizer in optimizers for group in optimizer.param_groups]
    prepared = prepare(*objects, **options)
    for group, parameters in zip((group for optimizer in optimizers for group in optimizer.param_groups), kept):
        group["params"] = parameters
    return prepared


def batches_of(group: dist.ProcessGroup, own: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Each rank's batch in turn, on all of them. The data and its order are then those of plain data parallelism."""
    batches: list[Any] = [None] * group.size()
    dist.all_gather_object(batches, {k: v.cpu() if isinstance(v, torch.Tensor) else v for k, v in own.items()}, group)
    yield from batches
