"""Remembers what a model was opened from, so that an adapter can tell whether its base is still that checkpoint.

peft saves only the base's name. If weights have changed since, by a merge, by training or by added tokens, that name
stands for another model.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

_WRAPPERS = re.compile(r"\.(base_layer|original_module|token_adapter)\b")  # that peft puts around a module


class Sample(NamedTuple):
    """A weight's shape and a few of its values. Training or merging changes some of them."""

    shape: torch.Size
    values: Tensor


@dataclass(frozen=True)
class Origin:
    name: str
    revision: str | None
    samples: dict[str, Sample | None]  # by the weight's name. None stands for a weight that is known to have changed.
    base: "Origin | None" = None  # if `name` is an adapter, which was merged into that

    def apart_from(self, folder: Path) -> "Origin":
        """The nearest origin that is left when `folder` is written over."""
        earlier = self.base and self.base.apart_from(folder)
        is_lost = earlier is not self.base or Path(self.name).resolve() == folder.resolve()
        return earlier if earlier and is_lost else self


def origin_of(model: PreTrainedModel) -> Origin | None:
    return vars(model).get("opened_from")


def note_origin(model: PreTrainedModel, name: str, revision: str | None = None, base: Origin | None = None) -> None:
    """Record that `name` opens with the weights that the model has now."""
    model.opened_from = Origin(name, revision, _samples(model), base)


def pass_on_origin(source: PreTrainedModel, model: PreTrainedModel) -> None:
    """Give the origin of `source` to a model that was made from its weights, which may be quantised there."""
    if not (origin := origin_of(source)):
        note_origin(model, source.name_or_path)
        return
    changed = dict.fromkeys(changed_weights(source, origin))
    model.opened_from = replace(origin, samples=_samples(model) | changed)


def changed_weights(model: PreTrainedModel, origin: Origin) -> dict[str, Tensor]:
    """The weights that are no longer those of `origin`, by their present names. An adapter's own are not among them."""
    changed = {}
    for name, weight, is_table in _weights(model):
        if (own_name := _WRAPPERS.sub("", name)) not in origin.samples:
            continue
        if (sample := origin.samples[own_name]) is None:
            changed[name] = weight
        elif is_plain(weight) and weight.ndim == len(sample.shape):  # a shard of FSDP or DeepSpeed is flat
            values = _sample(weight, is_table).values
            if weight.shape != sample.shape or not torch.equal(values, sample.values.to(values.dtype)):
                changed[name] = weight
    return changed


def is_plain(weight: Tensor) -> bool:
    """Whether the weight is neither quantised, nor sharded, nor offloaded."""
    return type(weight) is nn.Parameter and weight.is_floating_point() and weight.numel() > 0 and not weight.is_meta


def _samples(model: PreTrainedModel) -> dict[str, Sample | None]:
    found: dict[str, Sample | None] = {}
    for name, weight, is_table in _weights(model):
        if is_plain(weight):
            found[name] = _sample(weight, is_table)
        elif not weight.is_floating_point():  # if it is ever plain, it has been dequantised and has another shape
            found[name] = Sample(weight.shape, torch.empty(0))
    return found


def _sample(weight: Tensor, is_table: bool) -> Sample:
    """Take a value of each token from a table, since single tokens are set by hand, and a row from any matrix."""
    values = weight[:, 0] if is_table else weight[..., 0, :] if weight.ndim > 1 else weight
    return Sample(weight.shape, values.detach().to("cpu", copy=True))


def _weights(model: PreTrainedModel) -> Iterator[tuple[str, Tensor, bool]]:
    """Yield each weight with its name, and whether it is a table with a row for each token."""
    head = model.get_output_embeddings()
    heads = set(head.modules()) if head is not None else set()
    for path, module in model.named_modules():
        for name, weight in module.named_parameters(path, recurse=False):
            yield name, weight, weight.ndim == 2 and (isinstance(module, nn.Embedding) or module in heads)
