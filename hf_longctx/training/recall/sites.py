"""Finds the modules of any family's attention into whose weights a gain can be folded, by watching a short pass."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_longctx.layers.contract import Heads
from hf_longctx.layers.mixers.conv import CausalConv
from hf_longctx.layers.norm import is_norm
from hf_longctx.messages import InputError
from hf_longctx.models.decoder import Decoder, evaluating, input_device

Output = Tensor | tuple[Tensor, ...]  # of a module. Of a tuple, only the first counts here.


class Site(NamedTuple):
    """A module's features that get a gain."""

    name: str  # of the module, in the model
    on_queries: bool  # The features are then among its outputs. Otherwise they are its inputs, which attention gave.
    wanted: Tensor  # which of them. A fused projection also gives keys and values.
    head_size: int


def find_sites(model: PreTrainedModel) -> list[Site]:
    """For each attention layer, the last modules with weights that its queries pass, and its output projection."""
    attending: list[nn.Module] = []
    with evaluating(model):
        _short_pass(model, lambda heads: attending.append(heads.module))
    if not attending or len(set(attending)) < len(attending):
        raise InputError(f"Recall training needs layers that attend once in a pass, unlike {model.config.model_type}.")

    # Each part's output is cut from the graph, so a gradient from the queries reaches only the last parts before them.
    outputs: dict[nn.Module, Tensor] = {}
    seen: list[Heads] = []

    def cut(part: nn.Module, _: object, output: Output) -> Output:
        outputs[part] = first_of(output).detach().requires_grad_()
        return with_first(output, outputs[part].clone())  # some families change it in place

    with contextlib.ExitStack() as hooks, evaluating(model), torch.enable_grad():
        for part in (part for module in attending for part in module.modules() if part is not module):
            if hasattr(part, "weight"):
                hooks.enter_context(part.register_forward_hook(cut))
        _short_pass(model, seen.append)
    names = {module: name for name, module in model.named_modules()}
    return [site for heads in seen for site in _sites_of(heads, outputs, names)]


def first_of(output: Output) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]


def with_first(output: Output, first: Tensor) -> Output:
    return first if isinstance(output, Tensor) else (first, *output[1:])


def _short_pass(model: PreTrainedModel, watch: Callable[[Heads], None]) -> None:
    def attend(heads: Heads) -> Tensor:
        watch(heads)
        batch, count, length, _ = heads.q.shape
        return heads.v.new_zeros(batch, length, count, heads.v.shape[3])

    Decoder(model).hidden({"input_ids": torch.arange(3, 7, device=input_device(model))[None], "attend": attend})


def _sites_of(heads: Heads, outputs: dict[nn.Module, Tensor], names: dict[nn.Module, str]) -> list[Site]:
    inside = set(heads.module.modules())
    parts = [part for part in outputs if part in inside]  # in the order of their calls
    projections = [part for part in parts if isinstance(part, nn.Linear)]
    if not (projections and heads.q.requires_grad):
        raise InputError(f"Recall training finds no projections in {type(heads.module).__name__}.")

    sites = []
    gradients = torch.autograd.grad(heads.q.sum(), [outputs[part] for part in parts], allow_unused=True)
    for part, gradient in zip(parts, gradients):
        if gradient is None:
            continue
        if not (is_norm(part) or isinstance(part, nn.Linear | CausalConv)):
            raise InputError(f"Recall training cannot change queries that come from a {type(part).__name__}.")
        shape = part.get_parameter("weight").shape if is_norm(part) else gradient.shape[-1:]
        sites.append(Site(names[part], True, (gradient != 0).reshape(-1, *shape).any(0), heads.q.shape[3]))
    last = projections[-1]
    return [*sites, Site(names[last], False, torch.ones(last.in_features, dtype=torch.bool), heads.v.shape[3])]
