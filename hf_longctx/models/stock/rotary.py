"""Keeps a stock model's rotations true to its config, and to each document of a packed row."""

from contextvars import ContextVar
from copy import deepcopy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_longctx.models.rope import dynamic_step
from hf_longctx.models.stock.config import Fields, StockConfig
from hf_longctx.models.stock.shared_rows import SHARED
from hf_longctx.models.stock.subclass import by_name
from hf_longctx.segments import read_layout

GENERATING: ContextVar[bool] = ContextVar("generating", default=False)  # dynamic RoPE's length then grows in steps
_SETTINGS = ("rope_parameters", "max_position_embeddings", "original_max_position_embeddings")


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
    earlier, fresh = _skeleton(decoder, decoder.rope_built_for), _skeleton(decoder, _settings(decoder))
    for name, new in fresh.named_modules(remove_duplicate=False):
        if _is_rotary(new):
            device = next(decoder.get_submodule(name).buffers()).device
            with torch.inference_mode(False):  # the module outlasts this pass
                decoder.set_submodule(name, type(new)(new.config).to(device))
            continue
        old = vars(earlier.get_submodule(name))
        for key, value in vars(new).items():
            if isinstance(value, float | int) and value != old.get(key):
                setattr(decoder.get_submodule(name), key, value)
    watch_rope(decoder)


def speeds_up(decoder: PreTrainedModel, fields: Fields) -> bool:
    """Whether any pair now turns faster than the family's own code turns it under these fields of the config."""
    for name, module in _skeleton(decoder, fields).named_modules():
        if _is_rotary(module):
            before, now = type(module)(module.config), dict(decoder.get_submodule(name).named_buffers())
            for key, frequencies in before.named_buffers():
                if key in now and key.endswith("inv_freq") and (now[key].cpu() > 1.01 * frequencies.cpu()).any():
                    return True
    return False


def _skeleton(decoder: PreTrainedModel, fields: Fields) -> PreTrainedModel:
    """The decoder without weights, as it would be built with these settings of RoPE."""
    config = deepcopy(decoder.config)
    config.update({name: deepcopy(fields[name]) for name in _settings(decoder) if name in fields})
    with torch.device("meta"):
        return type(decoder)(config)


def has_rotary(decoder: PreTrainedModel) -> bool:
    return any(map(_is_rotary, decoder.modules()))


def _is_rotary(module: nn.Module) -> bool:
    return hasattr(module, "compute_default_rope_parameters")


def _settings(decoder: PreTrainedModel) -> Fields:
    return {name: getattr(decoder.config, name) for name in _SETTINGS if hasattr(decoder.config, name)}


def rope_lengths(config: StockConfig, lengths: Tensor) -> Tensor:
    """The lengths by which documents of these lengths get their frequencies. Equal results mean equal frequencies."""
    if config.rope["rope_type"] == "longrope":
        limit = config.rope.get("original_max_position_embeddings", config.max_position_embeddings)
        return lengths.clamp(limit, limit + 1)
    limit = config.max_position_embeddings
    lengths = lengths.clamp(min=limit)
    return lengths + (limit - lengths) % dynamic_step(limit) if GENERATING.get() else lengths


def _document_lengths(positions: Tensor) -> Tensor:
    """For each token, how far the positions of its document reach."""
    starts = read_layout(positions, position_ids=positions).segments.starts
    document = torch.zeros_like(positions) if starts is None else starts.cumsum(1)
    return torch.zeros_like(positions).scatter_reduce(1, document, positions + 1, "amax").gather(1, document)


@torch.compiler.disable
def _rotate_by_document(module: Any, args: tuple[object, ...], kwargs: dict[str, Any], output: Any) -> Any:
    """Give each document the frequencies of its own length. The stock module takes those of the batch's longest."""
    given, config = by_name(module.forward, args, kwargs), module.config
    positions = given["position_ids"]
    if shared := SHARED.get():
        lengths = rope_lengths(config, _document_lengths(shared.positions)[:, shared.own].to(positions))
    else:
        lengths = rope_lengths(config, _document_lengths(positions))

    module.forward(**given | {"position_ids": positions[:, :1] * 0})  # dynamic RoPE forgets the longest that it saw
    parts = [output] if isinstance(output, Tensor) else output
    for length in lengths.unique():  # from short to long, since its frequencies only grow
        own = lengths == length
        found = module.forward(**given | {"position_ids": F.pad(positions * own, (0, 1), value=int(length) - 1)})
        found = [found] if isinstance(found, Tensor) else found
        parts = [torch.where(own[..., None], new[:, :-1], old) for new, old in zip(found, parts)]
    return parts[0] if isinstance(output, Tensor) else tuple(parts)
