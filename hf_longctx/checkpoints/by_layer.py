"""Reads and writes a model one layer at a time, for a process that must never hold all of it."""

import re
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from hf_longctx.checkpoints import files
from hf_longctx.checkpoints.adapters import adapter
from hf_longctx.checkpoints.families.family import Family
from hf_longctx.checkpoints.history import history_of
from hf_longctx.checkpoints.load import from_checkpoint, open_as_base, our_weights, read_config
from hf_longctx.checkpoints.quantised import four_bits, keep_trainable, packed
from hf_longctx.messages import InputError
from hf_longctx.models.config import BackboneConfig
from hf_longctx.models.memory.heap import release_freed_memory
from hf_longctx.outputs.whole import write_json

Weights = dict[str, Tensor]
# A file takes a sixteenth of the model, within these bounds, and then the rest of the layer that fills it.
SMALLEST_FILE, LARGEST_FILE = 32 << 20, 4 << 30
_LAYER = re.compile(r"(?:^|\.)layers\.(\d+)\.")


def open_unread(source: str, dtype: str) -> PreTrainedModel:
    """Return the model of `source` on the CPU, without the matrices of its layers. `read_layer` reads one layer's.

    Until then each is a single NaN, stretched to its shape. A stock class, or an adapter's folder, is read whole.
    """
    family, config = read_config(source)
    if not isinstance(config, BackboneConfig) or adapter.base_of(source, {}):
        return from_checkpoint(source, dtype=dtype)
    found = _read(source, family, config, None)
    stored = config.dtype or found["model.embed_tokens.weight"].dtype
    wanted = stored if dtype == "auto" else getattr(torch, dtype)
    config.history, as_stored = history_of(source, {}) if family else config.history, deepcopy(config)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=wanted)

    def dtype_of(name: str) -> torch.dtype:
        return torch.float32 if any(part in name for part in model._keep_in_fp32_modules_strict) else wanted

    weights = {name: _unread(t, wanted) if t.is_meta else t.to(dtype_of(name)) for name, t in found.items()}
    try:
        model.load_state_dict(weights, strict=False, assign=True)
    except RuntimeError as error:
        raise InputError(f"The weights of {source} do not fit its config: {' '.join(str(error).split())}") from error
    model.tie_weights()
    if missing := [name for name, tensor in model.state_dict().items() if tensor.is_meta]:
        raise InputError(f"{source} lacks {len(missing)} weights, such as {missing[0]}.")
    for index, layer in enumerate(model.model.layers):
        matrices = {name: p for name, p in layer.named_parameters(f"model.layers.{index}") if found[name].is_meta}
        layer.read_weights = partial(_fill, matrices, partial(_read, source, family, as_stored, index))
    model.name_or_path = model.config.name_or_path = source
    model.generation_config = files.read_generation_config(source, {})
    return model.eval()


def open_in_4_bits(source: str, dtype: str, device: torch.device) -> PreTrainedModel:
    """`from_checkpoint` with `load_in_4bit`, but the host holds the plain weights of only one layer at a time.

    A stock class is read whole. So is an adapter's folder, which is merged first.
    """
    if not isinstance(read_config(source)[1], BackboneConfig) or adapter.base_of(source, {}):
        return open_as_base(source, dtype=dtype, device_map=device, load_in_4bit=True)
    plain, weights = open_unread(source, dtype), Weights()
    settings, options = four_bits(plain.dtype), {"dtype": plain.dtype, "device_map": device}
    for layer, own in weights_by_layer(plain):
        if layer is not None:
            read_layer(layer)
        linear = {id(module.weight) for module in (layer.modules() if layer else ()) if type(module) is nn.Linear}
        for name, tensor in own.items():
            if id(tensor) in linear:
                weights |= packed(name, tensor.detach(), settings, device)
            else:  # a view would keep its file's pages
                weights[name] = tensor.detach() if layer is None and tensor.ndim > 1 else tensor.detach().clone()
            tensor.data = _unread(tensor, tensor.dtype)
        release_freed_memory()
    plain.config.quantization_config = settings.to_dict()
    model = type(plain).from_pretrained(None, config=plain.config, state_dict=weights, **options)
    model.generation_config = plain.generation_config
    model.name_or_path = model.config.name_or_path = source
    keep_trainable(model)
    return model


def read_layer(layer: nn.Module) -> None:
    """Read the matrices that `open_unread` left out of this layer, if it left any."""
    if read := vars(layer).pop("read_weights", None):
        read()


def _read(source: str, family: Family | None, config: BackboneConfig, index: int | None) -> Weights:
    """Map the files anew, so that what is read of them goes with these tensors.

    Only the layer at `index` has values, or with None all but the layers' matrices. The rest is on the meta device.
    """

    def is_wanted(name: str, tensor: Tensor) -> bool:
        layer = _LAYER.search(name) if tensor.ndim > 1 else None
        return (int(layer[1]) if layer else None) == index

    found = {name: t if is_wanted(name, t) else t.to("meta") for name, t in files.read_weights(source, {}).items()}
    return our_weights(family, config, found) if family else found


def _fill(matrices: dict[str, nn.Parameter], read: Callable[[], Weights]) -> None:
    found = read()
    for name, parameter in matrices.items():
        parameter.data = found[name].to(parameter.dtype).contiguous()


def _unread(like: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.full((), torch.nan, dtype=dtype).expand(like.shape)


def layers_of(model: nn.Module) -> dict[str, nn.Module]:
    return {name: module for name, module in model.named_modules() if isinstance(module, GradientCheckpointingLayer)}


def weights_by_layer(model: nn.Module) -> Iterator[tuple[nn.Module | None, Weights]]:
    """Yield the weights outside the layers, a tied one once, and then each layer with its own."""
    weights = {id(t): (name, t) for name, t in reversed(model.state_dict(keep_vars=True).items())}
    rest, layers = dict(reversed(weights.values())), []
    for path, layer in layers_of(model).items():
        layers.append((layer, {name: rest.pop(name) for name in list(rest) if name.startswith(f"{path}.")}))
    yield None, rest
    yield from layers


def merged_by_layer(adapted: PreTrainedModel) -> tuple[PreTrainedModel, Iterator[Weights]]:
    """Take the LoRA off a model. Return the model, and its merged weights in float32, a layer at a time."""
    adapted = adapter.separate_weights(adapted)
    updates = {layer: _lora_layers(layer) for layer in layers_of(adapted).values()}
    inside = {update for found in updates.values() for update in found}
    outside = [update for update in _lora_layers(adapted) if update not in inside]
    modules = dict(adapted.get_base_model().named_modules())
    model = adapted.unload()
    for name, module in modules.items():
        if hasattr(module, "original_module"):  # it was trained in full, and peft has put the original back
            model.set_submodule(name, module.modules_to_save["default"])

    def merge(layer: nn.Module | None) -> None:
        for update in outside if layer is None else updates[layer]:
            update.merge()

    return model, changed_by_layer(model, merge)


def changed_by_layer(model: nn.Module, change: Callable[[nn.Module | None], None]) -> Iterator[Weights]:
    """Yield each layer's weights in float32, after `change` has had the layer. None stands for the other weights.

    The model lets go of each layer's weights when the next are asked for.
    """
    for layer, weights in weights_by_layer(model):
        if layer is not None:
            read_layer(layer)
        for tensor in weights.values():
            if tensor.is_floating_point() and tensor.itemsize < 4:  # or a small update would round away
                tensor.data = tensor.data.float()
        change(layer)
        yield {name: tensor.detach() for name, tensor in weights.items()}
        for tensor in weights.values():
            tensor.data = _unread(tensor, tensor.dtype)


def _lora_layers(module: nn.Module) -> list[PreTrainedModel]:
    return [inner for inner in module.modules() if hasattr(inner, "lora_A")]


def save_by_layer(model: nn.Module, layers: Iterable[Weights], folder: Path, save: Callable[[Weights], object]) -> None:
    """Write the weights as they come, in several files. `save` is the model's usual way of saving to `folder`."""
    whole = sum(parameter.numel() * parameter.itemsize for parameter in model.parameters())
    size = min(max(whole // 16, SMALLEST_FILE), LARGEST_FILE)
    parts, waiting, total = list[Path](), Weights(), 0

    def write() -> None:
        save(dict(waiting))
        parts.append((folder / SAFE_WEIGHTS_NAME).replace(folder / f"weights-{len(parts)}.part"))
        waiting.clear()
        release_freed_memory()

    for weights in layers:
        waiting |= weights
        total += sum(tensor.nbytes for tensor in weights.values())
        del weights
        if sum(tensor.nbytes for tensor in waiting.values()) >= size:
            write()
    if waiting:
        write()

    (folder / SAFE_WEIGHTS_INDEX_NAME).unlink(missing_ok=True)
    if len(parts) == 1:
        parts[0].replace(folder / SAFE_WEIGHTS_NAME)
        return
    places: dict[str, str] = {}
    for number, part in enumerate(parts, 1):
        path = part.replace(folder / f"model-{number:05}-of-{len(parts):05}.safetensors")
        places |= dict.fromkeys(files.names_in(path), path.name)
    write_json(folder / SAFE_WEIGHTS_INDEX_NAME, {"metadata": {"total_size": total}, "weight_map": places})
