"""Multiplies in bfloat16 on a CPU that has instructions for it, which halves a step's time."""

import contextlib
import random
from collections.abc import Iterator

import torch
from torch import nn
from transformers import PreTrainedModel

from hf_longctx.models.config import BackboneConfig
from hf_longctx.models.decoder import Decoder, input_device
from hf_longctx.ops.internals import cpu_has_bfloat16
from hf_longctx.training.recall.text import Texts

_SAMPLE_TOKENS = 128  # on which bfloat16 is tried
_HARMLESS_ROUNDING = 0.005  # nats of divergence a token, which is a tenth of what training leaves on short text


def suits_bfloat16(model: PreTrainedModel, texts: Texts, longest: int, seed: int) -> bool:
    """Whether the model is on such a CPU, and its predictions for at most `longest` tokens survive that type.

    Pythia's do not, since its scores and logits are small differences between large numbers.
    """
    if input_device(model).type != "cpu" or not cpu_has_bfloat16():
        return False
    ids = texts.draw(min(_SAMPLE_TOKENS, longest), random.Random(seed))
    decoder, batch = Decoder(model), {"input_ids": torch.tensor([ids])}
    exact = decoder.logits(decoder.hidden(batch)).log_softmax(2)
    with torch.autocast("cpu"):
        rounded = decoder.logits(decoder.hidden(batch)).log_softmax(2)
    return bool((exact.exp() * (exact - rounded)).sum(2).mean() < _HARMLESS_ROUNDING)


def is_made_for_bfloat16(config: BackboneConfig) -> bool:
    """Whether a model is expected to pass `suits_bfloat16`, before its weights are read."""
    return str(config.dtype).endswith("bfloat16")


def is_likely_to_round(config: BackboneConfig, on_cpu: bool) -> bool:
    """Whether a forecast should count on products in bfloat16."""
    return on_cpu and cpu_has_bfloat16() and is_made_for_bfloat16(config)


def products(in_bfloat16: bool) -> contextlib.AbstractContextManager[object]:
    """A block in which a CPU multiplies in bfloat16, or else as the training arguments say."""
    return torch.autocast("cpu") if in_bfloat16 else contextlib.nullcontext()


@contextlib.contextmanager
def matrices_rounded(model: PreTrainedModel) -> Iterator[None]:
    """Round the layers' frozen matrices once for a block. Autocast would round them again in every pass."""
    linear = [part for layer in Decoder(model).layers() for part in layer.modules() if type(part) is nn.Linear]
    exact = {part.weight: part.weight.data for part in linear}
    for weight in exact:
        weight.data = weight.data.bfloat16()
    try:
        yield
    finally:
        for weight, data in exact.items():
            weight.data = data
