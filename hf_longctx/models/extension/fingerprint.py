"""A small digest of a model's layers, which shows whether any trainer has changed them since it was taken."""

import hashlib
from typing import TypedDict

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

_SAMPLED = 64  # elements of each matrix
# Loading or saving in another type rounds the weights, which is no training. So each of these has a digest.
_ROUNDINGS = ((), (torch.bfloat16,), (torch.float16,), (torch.bfloat16, torch.float16), (torch.float16, torch.bfloat16))


class Fingerprint(TypedDict):
    base: str | None  # None if the weights are quantised, sharded or not loaded
    adapter: str | None  # None without a LoRA that has learnt something


def fingerprint(model: nn.Module) -> Fingerprint:
    """Digest some elements of every linear layer in the model's layers. Names and order do not count."""
    base, adapter = list[Tensor](), list[Tensor]()
    for layer in (module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)):
        for name, module in layer.named_modules():
            if isinstance(module, nn.Linear) and "lora_A" not in name:
                (adapter if "lora_B" in name else base).append(module.weight.data)
    samples = _samples(adapter)
    if samples is not None:
        samples = samples[samples.any(1)]  # B starts at zero
    return {"base": _digests(_samples(base)), "adapter": _digests(samples)}


def has_changed(then: Fingerprint, now: Fingerprint) -> bool:
    """Whether the weights have been trained between two fingerprints. What could not be read counts as unchanged."""

    def is_among(present: str, earlier: str | None) -> bool:
        return present.split()[0] in (earlier or "").split()

    if now["adapter"] and not is_among(now["adapter"], then["adapter"]):
        return True
    is_merged = then["adapter"] and not now["adapter"]  # which changes the base without any training
    return bool(then["base"] and now["base"] and not is_merged and not is_among(now["base"], then["base"]))


def _samples(weights: list[Tensor]) -> Tensor | None:
    """(matrices, _SAMPLED) in float32 on the host, or None if any matrix cannot be read."""
    samples = torch.zeros(len(weights), _SAMPLED, dtype=torch.float32, device="cpu")
    for row, weight in zip(samples, weights):
        is_plain = type(weight) is Tensor and weight.is_floating_point() and weight.itemsize > 1
        if not is_plain or weight.is_meta or weight.ndim != 2:
            return None
        found = weight[:8, : _SAMPLED // 8].flatten()
        row[: len(found)] = found
    return None if samples.isnan().any() else samples


def _digests(samples: Tensor | None) -> str | None:
    """One word for each rounding. The first is of the values as they are."""
    if samples is None or not len(samples):
        return None
    words = []
    for types in _ROUNDINGS:
        rounded = samples
        for dtype in types:
            rounded = rounded.to(dtype).float()
        words.append(hashlib.sha256(rounded.unique(dim=0).numpy().tobytes()).hexdigest()[:10])
    return " ".join(dict.fromkeys(words))
