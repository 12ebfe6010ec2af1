"""Keeps a stock model's rotations true to its config, and to each document of a packed row."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_longctx.models.stock.subclass import by_name
from hf_longctx.segments import read_layout


def watch_rope(decoder: PreTrainedModel) -> None:
    """Note the settings that the decoder's rotary modules were built with, and hook those that depend on length."""
    decoder.rope_built_for = deepcopy(_settings(decoder))
    for module in filter(_is_rotary, decoder.modules()) if decoder.config.rope_depends_on_length else ():
        module.register_forward_hook(_rotate_by_document, with_kwargs=True)


def follow_config(decoder: PreTrainedModel) -> None:
    """If the config's RoPE has changed, take over what a model that is built from it would have.

    A stock model reads RoPE only once, into its rotary modules. Some families also scale their scores by it.
    """
    if decoder.rope_built_for == _settings(decoder):
        return
    with torch.device("meta"):
        fresh = type(decoder)(deepcopy(decoder.config))
    for name, new in fresh.named_modules(remove_duplicate=False):
        if _is_rotary(new):
            device = next(decoder.get_submodule(name).buffers()).device
            with torch.inference_mode(False):  # the module outlasts this pass
                decoder.set_submodule(name, type(new)(new.config).to(device))
        elif "Attention" in type(new).__name__:
            vars(decoder.get_submodule(name)).update({k: v for k, v in vars(new).items() if isinstance(v, float)})
    watch_rope(decoder)


def has_rotary(decoder: PreTrainedModel) -> bool:
    return any(map(_is_rotary, decoder.modules()))


def _is_rotary(module: nn.Module) -> bool:
    return hasattr(module, "compute_default_rope_parameters")


def _settings(decoder: PreTrainedModel) -> tuple[object, ...]:
    return decoder.config.rope_parameters, decoder.config.max_position_embeddings


@torch.compiler.disable
def _rotate_by_document(module: Any, args: tuple[object, ...], kwargs: dict[str, Any], output: Any) -> Any:
    """Give each document the frequencies of its own length. The stock module takes those of the batch's longest."""
    given, config = by_name(module.forward, args, kwargs), module.config
    positions = given["position_ids"]
    starts = read_layout(positions, position_ids=positions).segments.starts
    document = torch.zeros_like(positions) if starts is None else starts.cumsum(1)
    lengths = torch.zeros_like(positions).scatter_reduce(1, document, positions + 1, "amax").gather(1, document)
    limit = config.rope.get("original_max_position_embeddings", config.max_position_embeddings)
    lengths = lengths.clamp(limit, limit + 1 if config.rope["rope_type"] == "longrope" else None)

    module.forward(**given | {"position_ids": positions[:, :1] * 0})  # dynamic RoPE forgets the longest that it saw
    parts = [output] if isinstance(output, Tensor) else output
    for length in lengths.unique():  # from short to long, since its frequencies only grow
        own = lengths == length
        found = module.forward(**given | {"position_ids": positions * own})
        found = [found] if isinstance(found, Tensor) else found
        parts = [torch.where(own[..., None], new, old) for new, old in zip(found, parts)]
    return parts[0] if isinstance(output, Tensor) else tuple(parts)
