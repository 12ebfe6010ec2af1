"""What the trainer needs to run a loss other than the model's own."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor, nn
from transformers import PreTrainedModel

# It takes the model and a batch. Its "loss" is the batch's mean, and any other entries are parts, which are logged.
Loss = Callable[[PreTrainedModel, Any], Mapping[str, Tensor | float]]
Result = TypeVar("Result")


@dataclass
class Opaque:
    """Holds a batch that is no mapping of tensors, so that `Trainer` passes it on untouched."""

    batch: Any


@dataclass
class OpaqueCollator:
    collate: Callable[[list[Any]], Any]

    def __call__(self, examples: list[Any]) -> Mapping[str, Any]:
        batch = self.collate(examples)
        return batch if isinstance(batch, Mapping) else {"opaque": Opaque(batch)}


def batch_of(inputs: Mapping[str, Any]) -> Any:
    """Return what the collator inside an `OpaqueCollator` gave."""
    return inputs["opaque"].batch if "opaque" in inputs else inputs


def as_forward_pass(model: nn.Module, work: Callable[[], Result], wrapper: nn.Module | None = None) -> Result:
    """Do `work` as the model's forward pass, which is called through the `wrapper` if there is one.

    DDP prepares to average gradients, and FSDP gathers the embeddings and the head, only around that pass. `work` may
    then use any part of the model, and call the model itself.
    """
    usual = vars(model).get("forward")

    def forward(_: None) -> Result:
        with _forward_set(model, usual):
            return work()

    with _forward_set(model, forward):
        return (model if wrapper is None else wrapper)(None)  # DDP needs an argument


@contextlib.contextmanager
def _forward_set(model: nn.Module, forward: Callable[..., Any] | None) -> Iterator[None]:
    """Give this one model another `forward` for a block. None stands for that of its class."""

    def put(function: Callable[..., Any] | None) -> None:
        if function is None:
            vars(model).pop("forward", None)
        else:
            vars(model)["forward"] = function

    before = vars(model).get("forward")
    put(forward)
    try:
        yield
    finally:
        put(before)
