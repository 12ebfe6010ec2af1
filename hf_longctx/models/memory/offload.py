"""Keeps checkpointed layers' inputs in host memory, and takes no more of it than their size.

torch rounds each pinned allocation up to a power of two, and keeps it for a later one of that size. A tensor in one
allocation can so take twice its size, and more when the rows' lengths vary. Equal blocks serve any length.
"""

import functools
import inspect
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_longctx.compat import CHECKPOINTING
from hf_longctx.models.internals import wrap_checkpoints
from hf_longctx.models.memory.cpu_checkpoints import sparing_memory

BLOCK_BYTES = 4 << 20  # a power of two, and long enough to hide the cost of starting a copy
_ENABLE = f"{CHECKPOINTING}_enable"


class Offloaded(NamedTuple):
    blocks: list[Tensor]
    shape: torch.Size
    device: torch.device


def to_host(x: Tensor) -> Offloaded:
    parts = x.detach().reshape(-1).split(BLOCK_BYTES // x.itemsize)
    blocks = [torch.empty(len(part), dtype=x.dtype, device="cpu", pin_memory=not x.is_cpu) for part in parts]
    for block, part in zip(blocks, parts):
        block.copy_(part)  # the host waits: if it ran ahead, it would ask for blocks that are about to be free
    return Offloaded(blocks, x.shape, x.device)


def from_host(offloaded: Offloaded) -> Tensor:
    blocks, shape, device = offloaded
    x = torch.empty(shape, dtype=blocks[0].dtype, device=device)
    for part, block in zip(x.view(-1).split([len(block) for block in blocks]), blocks):
        part.copy_(block, non_blocking=True)
    return x


def _offloading(checkpoint: Callable[..., object], *args: object, **kwargs: object) -> object:
    with torch.autograd.graph.saved_tensors_hooks(to_host, from_host):
        return checkpoint(*args, **kwargs)


@functools.wraps(getattr(PreTrainedModel, _ENABLE))
def _enable(self: PreTrainedModel, *args: object, **kwargs: object) -> None:
    theirs = getattr(PreTrainedModel, _ENABLE)
    call = inspect.signature(theirs).bind(self, *args, **kwargs)
    offload = call.arguments.pop("offload", False)
    theirs(*call.args, **call.kwargs)
    wrap_checkpoints(self, sparing_memory)
    if offload:
        wrap_checkpoints(self, _offloading)


class Offloading:
    """Wraps the checkpoints, in the method that turns them on. Its name depends on the version."""


setattr(Offloading, _ENABLE, _enable)
