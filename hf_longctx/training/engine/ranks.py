"""Shards a model with FSDP2, gathers it again, and hands batches around a group of ranks that share each row."""

import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

import torch.distributed as dist
from accelerate import Accelerator
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from hf_longctx.checkpoints.by_layer import Weights, layers_of, read_layer, save_by_layer, weights_by_layer
from hf_longctx.messages import InputError
from hf_longctx.models.decoder import Decoder
from hf_longctx.models.memory.heap import release_freed_memory


def shard(model: nn.Module, accelerator: Accelerator) -> None:
    """Shard the model by block. The embeddings and the head stay with the root, where the chunked loss reads them.

    A block that is still unread is read just before, so that only one is ever whole.
    """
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
    for block in layers_of(model).values():
        read_layer(block)
        fully_shard(block, reshard_after_forward=plugin.reshard_after_forward, **options)
        release_freed_memory()
    fully_shard(model, reshard_after_forward=False, **options)
    vars(model)["is_sharded_by_layer"] = True


def is_sharded(model: nn.Module) -> bool:
    """Whether `shard` has split the model."""
    return vars(model).get("is_sharded_by_layer", False)


def reshard(model: nn.Module) -> None:
    """Drop the whole weights that a pass without backward has left gathered."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def gather_by_layer(model: nn.Module, keep: bool) -> Iterator[Weights] | None:
    """Gather the weights on the host, a layer at a time. A rank that does not `keep` them takes part, and gets None."""
    reshard(model)
    layers = (_gathered(weights, keep) for _, weights in weights_by_layer(model))
    if keep:
        return layers
    for _ in layers:
        pass
    return None


def gather_trained(model: nn.Module, keep: bool) -> Weights:
    """Gather the weights that are trained, and the embeddings and the head, which peft saves if tokens were added."""
    reshard(model)
    inside = {id(parameter) for layer in layers_of(model).values() for parameter in layer.parameters()}
    weights = model.state_dict(keep_vars=True)
    return _gathered({name: t for name, t in weights.items() if t.requires_grad or id(t) not in inside}, keep)


def _gathered(weights: Weights, keep: bool) -> Weights:
    release_freed_memory()
    found = {}
    for name, tensor in weights.items():
        whole = tensor.detach()
        if isinstance(whole, DTensor):  # FSDP may have offloaded the shard
            whole = cast(DTensor, whole.to(whole.device_mesh.device_type)).full_tensor()
        if keep:
            found[name] = whole.cpu()
    return found


def save_gathered(model: nn.Module, folder: Path, save: Callable[[Weights], object], writes: bool) -> None:
    """Save a model that `shard` has split, without ever holding all of it. Every rank must call this."""
    if Decoder(model).has_adapter:
        if weights := gather_trained(model, keep=writes):
            save(weights)
    elif layers := gather_by_layer(model, keep=writes):
        save_by_layer(model, layers, folder, save)


def batches_of(group: dist.ProcessGroup, own: dict[str, Any]) -> list[dict[str, Any]]:
    """Give every rank the batches of all, each with its `sequence_group`, for them to work through together.

    The data and its order are then those of plain data parallelism.
    """
    batches = [own] * group.size()
    dist.all_gather_object(batches, {k: v.cpu() if isinstance(v, Tensor) else v for k, v in own.items()}, group)
    return [batch | {"sequence_group": group} for batch in batches]
