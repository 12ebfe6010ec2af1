"""What recall training learns: how sharply each attention head looks, and how much of its output is passed on.

These are few numbers, so a few hundred short rows settle them. Whole matrices would follow the noise of so little data.
"""

import contextlib
import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedModel

from hf_longctx.checkpoints.by_layer import Weights, changed_by_layer
from hf_longctx.layers.norm import is_norm
from hf_longctx.ops.tensors import widen
from hf_longctx.training.edits.edit import Edit
from hf_longctx.training.recall.sites import Output, Site, find_sites, first_of, with_first

# Adam moves each parameter by about the learning rate. A head has many features, whose noise adds up.
_FEATURE_SPEED = 0.5


class Gains(nn.Module):
    """The gains of one site, as logarithms: one for each head, and one for each of its features."""

    wanted: Tensor

    def __init__(self, site: Site) -> None:
        super().__init__()
        features = site.wanted.numel()
        size = math.gcd(features, site.head_size)
        self.on_queries = site.on_queries
        self.register_buffer("wanted", site.wanted, persistent=False)
        self.of_heads = nn.Parameter(torch.zeros(features // size, 1))
        self.of_features = nn.Parameter(torch.zeros(features // size, size))

    def forward(self) -> Tensor:
        logarithms = (self.of_heads + _FEATURE_SPEED * self.of_features).view(self.wanted.shape)
        return (logarithms * self.wanted.to(logarithms.device)).exp()


class HeadGains(Edit):
    """Gives the `Gains` to the modules at each attention layer's sites. They fold into those modules' weights."""

    def __init__(self) -> None:
        self.is_on = True
        self.sites: list[Site] = []
        self.hooks: list[RemovableHandle] = []

    def attach(self, model: PreTrainedModel) -> PreTrainedModel:
        self.sites = self.sites or find_sites(model)
        self.hooks = [self._attach_to(model.get_submodule(site.name), site) for site in self.sites]
        return model

    @torch.no_grad()
    def sharpen(self, edited: PreTrainedModel, gain: float) -> None:
        """Give all heads this gain on their queries."""
        for gains in self._gains_in(edited).values():
            if gains.on_queries:
                gains.of_heads.fill_(math.log(gain))

    @contextlib.contextmanager
    def disabled(self, edited: PreTrainedModel) -> Iterator[None]:
        self.is_on = False
        try:
            yield
        finally:
            self.is_on = True

    def merge(self, edited: PreTrainedModel) -> PreTrainedModel:
        for module, gains in self._gains_in(edited).items():
            _fold(gains, module)
        return self.remove(edited)

    def merge_by_layer(self, edited: PreTrainedModel) -> tuple[PreTrainedModel, Iterator[Weights]]:
        found, model = self._gains_in(edited), self.remove(edited)

        def fold_into(layer: nn.Module | None) -> None:
            for module in found.keys() & (layer.modules() if layer else ()):
                _fold(found[module], module)

        return model, changed_by_layer(model, fold_into)

    def remove(self, edited: PreTrainedModel) -> PreTrainedModel:
        for hook in self.hooks:
            hook.remove()
        for module in self._gains_in(edited):
            del module.gains
        return edited

    def _gains_in(self, edited: PreTrainedModel) -> dict[nn.Module, Gains]:
        return {edited.get_submodule(site.name): edited.get_submodule(f"{site.name}.gains") for site in self.sites}

    def _attach_to(self, module: nn.Module, site: Site) -> RemovableHandle:
        gains = Gains(site).to(module.get_parameter("weight").device)
        module.add_module("gains", gains)

        def scaled(x: Tensor) -> Tensor:
            return x * gains().to(x.dtype) if self.is_on else x

        def scale_queries(_: nn.Module, __: object, output: Output) -> Output:
            return with_first(output, scaled(first_of(output)))

        if site.on_queries:
            return module.register_forward_hook(scale_queries)
        return module.register_forward_pre_hook(lambda _, inputs: scaled(inputs[0]))


@torch.no_grad()
def _fold(gains: Gains, module: nn.Module) -> None:
    """Change the module's weights so that it computes without the gains what it does with them."""
    factors, weight = gains(), module.get_parameter("weight")
    if not gains.on_queries:
        weight.mul_(factors)
        return
    if is_norm(module):
        offset = _offset_of(module)
        weight.copy_((widen(weight) + offset) * factors - offset)
    else:  # the outputs lie along the first axis
        weight.movedim(0, -1).mul_(factors)
    if isinstance(bias := getattr(module, "bias", None), Tensor):
        bias.mul_(factors)


def _offset_of(norm: nn.Module) -> int:
    """1 for a norm that scales by 1 + weight, as Gemma's does, and otherwise 0."""
    weight = norm.get_parameter("weight")
    zeros = {name: torch.zeros_like(parameter) for name, parameter in norm.named_parameters(recurse=False)}
    x = torch.arange(weight.numel()).to(weight).view(1, 1, *weight.shape)
    return int(first_of(functional_call(norm, zeros, x)).any())
