"""Measures what a model costs to run: its cache, and how fast it reads a prompt and writes an answer."""

import time
from typing import TypedDict

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from hf_longctx.inference.branches import CHUNK
from hf_longctx.models.decoder import evaluating, input_device
from hf_longctx.planning.memory import cache_bytes

_WARM_UP, _ANSWER = 512, 16  # tokens. The first pass compiles the kernels.


class Running(TypedDict):
    cache_bytes: int  # of one row
    reading: float  # tokens a second, as is the next
    answering: float


def measure_running(model: PreTrainedModel, ids: list[int]) -> Running:
    """Time the model on this prompt, and on an answer to it."""
    prompt = torch.tensor([ids], device=input_device(model))
    with evaluating(model):
        _seconds(model, prompt[:, :_WARM_UP])
        reading, answering = _seconds(model, prompt)
    cache = sum(cache_bytes(model.config, len(ids), 0, model.dtype.itemsize).values())
    return {"cache_bytes": cache, "reading": len(ids) / reading, "answering": _ANSWER / answering}


def _seconds(model: PreTrainedModel, prompt: Tensor) -> tuple[float, float]:
    """How long reading takes, and how long answering does."""
    cache = DynamicCache()

    def next_token(ids: Tensor) -> Tensor:
        logits = model(ids, past_key_values=cache, logits_to_keep=1).logits
        return ids.new_tensor([[logits.argmax().item()]])  # this waits for the device

    began = time.perf_counter()
    for chunk in prompt.split(CHUNK, 1):
        token = next_token(chunk)
    read = time.perf_counter()
    for _ in range(_ANSWER):
        token = next_token(token)
    return read - began, time.perf_counter() - read
