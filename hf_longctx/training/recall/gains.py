"""What recall training learns: how sharply each attention head looks, and how much of its output is passed on.

These are few numbers, so a few hundred short rows settle them. Whole matrices would follow the noise of so little data.
"""

import contextlib
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedModel

from hf_longctx.layers.mixers.attention import Attention
from hf_longctx.layers.norm import Norm
from hf_longctx.training.edits.edit import Edit

# Adam moves each parameter by about the learning rate. A head has many features, whose noise adds up.
_FEATURE_SPEED = 0.5


class LayerGains(nn.Module):
    """One attention layer's gains, as logarithms."""

    def __init__(self, layer: Attention, start: Tensor) -> None:
        """`start`, (d,), is the gain on each query's features to begin with."""
        super().__init__()
        device = layer.o_proj.weight.device
        heads = layer.query_heads if layer.q_norm is None else 1  # all heads share the weight of a norm
        self.sharpness = nn.Parameter(torch.zeros(heads, 1, device=device))
        self.query_features = nn.Parameter((start.log() / _FEATURE_SPEED).repeat(heads, 1).to(device))
        self.loudness = nn.Parameter(torch.zeros(layer.query_heads, 1, device=device))
        self.output_features = nn.Parameter(torch.zeros(layer.query_heads, layer.head_dim, device=device))

    def on_queries(self, layer: Attention) -> Tensor:
        """The gain on each output of `_last_on_queries(layer)`. It is 1 on those that are no queries."""
        logs = self.sharpness + _FEATURE_SPEED * self.query_features  # (heads, d)
        if layer.q_norm is not None:
            return logs.flatten().exp()
        if layer.conv1d is not None:  # the keys and the values follow
            return F.pad(logs.flatten(), (0, 2 * layer.key_heads * layer.head_dim)).exp()
        return F.pad(logs, (0, layer.head_dim if layer.gated else 0)).flatten().exp()

    def on_outputs(self) -> Tensor:
        """The gain on each input of the output projection."""
        return (self.loudness + _FEATURE_SPEED * self.output_features).flatten().exp()


class HeadGains(Edit):
    """Gives every attention layer its `LayerGains`. They fold into the layer's own weights."""

    def __init__(self, start: Tensor) -> None:
        self.start = start
        self.is_on = True
        self.hooks: list[RemovableHandle] = []

    def attach(self, model: PreTrainedModel) -> PreTrainedModel:
        self.hooks = [hook for layer in attention_layers(model).values() for hook in self._attach_to(layer)]
        return model

    @contextlib.contextmanager
    def disabled(self, edited: PreTrainedModel) -> Iterator[None]:
        self.is_on = False
        try:
            yield
        finally:
            self.is_on = True

    @torch.no_grad()
    def merge(self, edited: PreTrainedModel) -> PreTrainedModel:
        for layer in attention_layers(edited).values():
            gains = _gains_of(layer)
            _amplify(_last_on_queries(layer), gains.on_queries(layer))
            layer.o_proj.weight.mul_(gains.on_outputs())
        return self.remove(edited)

    def remove(self, edited: PreTrainedModel) -> PreTrainedModel:
        for hook in self.hooks:
            hook.remove()
        for layer in attention_layers(edited).values():
            delattr(layer, "gains")
        return edited

    def _attach_to(self, layer: Attention) -> list[RemovableHandle]:
        gains = LayerGains(layer, self.start)
        layer.add_module("gains", gains)

        def scale_queries(_: nn.Module, __: object, output: Tensor | tuple[Tensor, Tensor]) -> object:
            if not self.is_on:
                return output
            if isinstance(output, Tensor):
                return output * gains.on_queries(layer).to(output.dtype)
            return output[0] * gains.on_queries(layer).to(output[0].dtype), output[1]

        def scale_outputs(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            return inputs[0] * gains.on_outputs().to(inputs[0].dtype) if self.is_on else inputs[0]

        on_queries = _last_on_queries(layer).register_forward_hook(scale_queries)
        return [on_queries, layer.o_proj.register_forward_pre_hook(scale_outputs)]


def attention_layers(model: PreTrainedModel) -> dict[int, Attention]:
    return {module.layer_idx: module for module in model.modules() if isinstance(module, Attention)}


def _gains_of(layer: Attention) -> LayerGains:
    gains = layer.get_submodule("gains")
    assert isinstance(gains, LayerGains)
    return gains


def _last_on_queries(layer: Attention) -> nn.Module:
    """The last module that the queries pass before RoPE. Only there does a gain fold into the weights."""
    return layer.q_norm or layer.conv1d or layer.q_proj


def _amplify(module: nn.Module, gains: Tensor) -> None:
    """Change the module's weights so that its outputs are multiplied by `gains`."""
    if isinstance(module, Norm):
        module.amplify(gains)
        return
    for parameter in module.parameters():  # the outputs lie along the first axis of a weight and of a bias
        parameter.movedim(0, -1).mul_(gains)
