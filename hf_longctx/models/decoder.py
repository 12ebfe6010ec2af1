"""The one interface to a causal language model, whichever code runs its layers."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from hf_longctx.messages import InputError
from hf_longctx.models import features
from hf_longctx.models.backbone import Backbone
from hf_longctx.ops.divergence import Prediction, token_divergence
from hf_longctx.ops.linear import project
from hf_longctx.ops.logprobs import AS_IT_IS, Finish, token_logprobs
from hf_longctx.ops.tensors import widen

_MIXER_NAMES = ("mixer", "self_attn", "linear_attn", "attention", "attn", "mamba", "conv")
_PROBE_TOKENS = 8  # in each of two documents


class Decoder:
    """A view of our backbone, of a stock class, or of either inside a peft adapter. It holds no state of its own.

    Any other causal language model can be read through it too. Such a model supports no feature.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model

    @property
    def has_adapter(self) -> bool:
        return hasattr(self.model, "peft_config")

    @property
    def unwrapped(self) -> PreTrainedModel:
        """The model inside peft's wrapper. Its layers keep their adapters."""
        return self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model

    @property
    def config(self) -> PreTrainedConfig:
        return self.model.config

    @property
    def context_length(self) -> int | None:
        return features.context_length(self.config)

    @property
    def vocab_size(self) -> int:
        return self.config.get_text_config().vocab_size

    def supports(self, feature: features.Feature) -> bool:
        """Whether the model has the feature. A model without a language head, such as a classifier, has none."""
        return features.supports(getattr(self.model, "config", None), feature) and self._has_head()

    def require(self, feature: features.Feature, asked_by: str | None = None) -> None:
        """Refuse a model that lacks the feature. The message names `asked_by`, or else the feature."""
        features.require(getattr(self.model, "config", None), feature, asked_by)
        if not self._has_head():
            name = type(self.unwrapped).__name__
            raise InputError(f"{asked_by or feature} needs a causal language model, not a {name}.")

    def require_merged(self) -> None:
        """Refuse a model that has an adapter."""
        if self.has_adapter:
            raise InputError("This model has an adapter. Merge it first, with merge_and_unload().")

    @property
    def backbone(self) -> Backbone:
        """Our backbone, for code that runs its layers with states or a context of its own."""
        self.require("layers", "Running layers one by one")
        return self.unwrapped.model

    def layers(self) -> list[nn.Module]:
        return [module for module in self.model.modules() if isinstance(module, GradientCheckpointingLayer)]

    def mixers(self) -> dict[int, nn.Module]:
        """Each layer's attention or recurrent part, by the layer's index. A layer without one is left out."""
        found = {}
        for index, layer in enumerate(self.layers()):
            if names := [name for name in _MIXER_NAMES if hasattr(layer, name)]:
                found[index] = getattr(layer, names[0])
        return found

    def hidden(self, batch: Mapping[str, Any]) -> Tensor:
        """The states that the head reads, (batch, length, width). `batch` holds arguments of the forward pass."""
        inputs = {name: value for name, value in batch.items() if name not in ("labels", "shift_labels")}
        length = inputs["input_ids" if inputs.get("inputs_embeds") is None else "inputs_embeds"].shape[1]
        with head_inputs(self.model) as taken:
            self.model(**{"use_cache": False} | inputs)
        if not taken or taken[0].shape[1] < length:
            raise InputError(f"{type(self.model).__name__} does not pass every position through its output embeddings.")
        return taken[0][:, -length:]  # a tuned prompt comes before the tokens

    def logits(self, hidden: Tensor) -> Tensor:
        """The logits of a few states, in float32, with the family's scale and cap."""
        head, finish = self._head()
        return finish(widen(project(hidden, head)[0]))

    def logprobs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """Each target's log-probability, or 0 where it is -100, without full logits. Targets are shifted already."""
        head, finish = self._head()
        return token_logprobs(hidden, head, targets, self.vocab_size, finish)

    def prediction(self, hidden: Tensor) -> Prediction:
        """The next-token distributions that these states stand for, as `token_divergence` takes them."""
        return Prediction(hidden, *self._head())

    def divergence(self, hidden: Tensor, teacher: Prediction, wanted: Tensor | None = None) -> Tensor:
        """KL(teacher ‖ this model) at each token, or 0 where `wanted` is false, without full logits."""
        return token_divergence(self.prediction(hidden), teacher, self.vocab_size, wanted)

    def leaks(self) -> bool:
        """Whether a document of a packed row sees the one before it.

        This takes the gradient of the second document's logits by the first one's embeddings. It is exactly zero in
        attention that keeps them apart, so no rounding hides a leak.
        """
        table, embedded = self.model.get_input_embeddings(), list[Tensor]()

        def watch(_: nn.Module, __: object, output: Tensor) -> Tensor:
            embedded.append(output.detach().requires_grad_())
            return embedded[-1].clone()  # some models scale it in place

        columns = torch.arange(2 * _PROBE_TOKENS, device=input_device(self.model))[None]
        packed = {"input_ids": (columns + 3) % self.vocab_size, "position_ids": columns % _PROBE_TOKENS}
        with table.register_forward_hook(watch), evaluating(self.model), torch.enable_grad():
            second = self.model(**packed, use_cache=False).logits[:, -_PROBE_TOKENS:]
            (gradient,) = torch.autograd.grad(second.float().square().mean(), embedded[0])
        return bool(gradient[:, :_PROBE_TOKENS].nan_to_num().any())

    def _has_head(self) -> bool:
        return self.model.get_output_embeddings() is not None

    def _head(self) -> tuple[Callable[[Tensor], Tensor], Finish]:
        if self.supports("packing"):
            return self.model.get_output_embeddings(), getattr(self.unwrapped, "finish", AS_IT_IS)
        return self._own_logits, AS_IT_IS

    def _own_logits(self, hidden: Tensor) -> Tensor:
        """Let a foreign model finish its logits itself: run one token, and swap the head's input for `hidden`."""
        token = torch.zeros(1, 1, dtype=torch.long, device=input_device(self.model))
        states = hidden.reshape(1, -1, hidden.shape[-1])
        with self.model.get_output_embeddings().register_forward_pre_hook(lambda *_: states):
            logits = self.model(input_ids=token, use_cache=False).logits
        return logits.view(*hidden.shape[:-1], -1)


@contextlib.contextmanager
def head_inputs(model: PreTrainedModel) -> Iterator[list[Tensor]]:
    """Collect the states that reach the model's head. The head gets only the last token's, so no full logits arise."""
    taken: list[Tensor] = []

    def take(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        taken.append(inputs[0])
        # With the strides of a slice, torch would copy all of a frozen head's weight for this one product.
        return inputs[0][:, -1:].clone(memory_format=torch.contiguous_format)

    with model.get_output_embeddings().register_forward_pre_hook(take):
        yield taken


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Run the model without dropout and gradients, and then put each module back into the mode that it had."""
    training = [module for module in model.modules() if module.training]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module in training:
            module.training = True


def input_device(model: PreTrainedModel) -> torch.device:
    """Where tokens go. Offloaded embeddings lie on the meta device, and take theirs from the CPU."""
    device = model.get_input_embeddings().weight.device
    return torch.device("cpu") if device.type == "meta" else device
