"""Differentiable collectives. Every rank of a group must call them in the same order, in backward too."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group, gathered = group, x.new_empty(group.size(), *x.shape)
        dist.all_gather(list(gathered), x.contiguous(), group)
        return gathered

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        total = grad.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=ctx.group)
        return total[ctx.group.rank()], None


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group, received = group, x.new_empty(x.shape)
        dist.all_to_all_single(received, x.contiguous(), group=group)
        return received

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return all_to_all(grad, ctx.group), None


def all_gather(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    """(ranks, …): every rank's x. Its gradient is the sum over the ranks."""
    return _AllGather.apply(x, group)


def all_to_all(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    """x is (ranks, …). Part r goes to rank r, and part r of the result came from there."""
    return _AllToAll.apply(x, group)
