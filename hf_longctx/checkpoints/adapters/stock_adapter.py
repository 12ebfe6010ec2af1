"""Rewrites a saved LoRA adapter so that peft can put it on the stock model that it names as its base.

Most weights are only renamed, and get our names back on loading. Where the stock model needs them in another form,
the file holds both forms.
"""

import re
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_longctx.checkpoints import files
from hf_longctx.checkpoints.families import FAMILIES, reads
from hf_longctx.checkpoints.families.family import Fields
from hf_longctx.hub.folder import read_json
from hf_longctx.messages import InputError, say_once
from hf_longctx.models.decoder import Decoder
from hf_longctx.outputs.whole import whole_file, write_json

if TYPE_CHECKING:
    from peft import PeftModel
    from peft.tuners.lora import LoraLayer

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."  # of each key in peft's files
_INSIDE_PEFT = re.compile(r"\.(base_layer|original_module|modules_to_save|lora_\w+)\b")
_NOT_REWRITTEN = ("use_dora", "lora_bias", "exclude_modules", "trainable_token_indices")


def stock_modules(model: PreTrainedModel) -> dict[str, list[str]]:
    """Each module of the stock model that `model` came from, with the modules of ours that it holds."""
    modules = defaultdict(list)
    if family := FAMILIES.get(getattr(model.config, "source_family", "")):
        parameters = model.named_parameters(remove_duplicate=False)
        weights = (name for name, _ in parameters if name.endswith(".weight") or ".experts." in name)
        for name in dict.fromkeys(_INSIDE_PEFT.split(name.rpartition(".")[0])[0] for name in weights):
            modules[family.their_name(f"{name}.", model.config).removesuffix(".")].append(name)
    return dict(modules)


def key_mapping(model: PreTrainedModel) -> dict[str, str]:
    """peft's `key_mapping` from stock module names to ours. Layers share a pattern, unless their names differ."""
    layer, patterns = re.compile(r"(?<=layers\.)\d+"), defaultdict[str, set[str]](set)
    renamed = {theirs: ours[0] for theirs, ours in stock_modules(model).items() if len(ours) == 1 and theirs != ours[0]}
    for old, new in renamed.items():
        patterns[layer.sub(r"(\\d+)", old)].add(layer.sub(r"\\1", new))
    shared = {old: new.pop() for old, new in patterns.items() if len(new) == 1}
    single = {old: new for old, new in renamed.items() if layer.sub(r"(\\d+)", old) not in shared}
    return {rf"^{old}\.": f"{new}." for old, new in (shared | single).items()}


def write_stock_form(adapted: "PeftModel | PreTrainedModel", folder: Path, keep_ours: bool) -> None:
    """Rewrite the adapter that peft has just saved in `folder`. With `keep_ours`, no weight of ours is removed."""
    path, model = folder / WEIGHTS, Decoder(adapted).unwrapped
    if not path.is_file() or not (modules := stock_modules(model)):
        return
    config = read_json(folder / CONFIG)
    if _is_not_stock(config["base_model_name_or_path"]):
        return
    without_lora = FAMILIES[model.config.source_family].without_lora
    to_merge = [module for name, module in model.named_modules() if _leaf(name) in without_lora]
    weights, stock = load_file(path), dict[str, Tensor]()
    if obstacle := _obstacle(config, to_merge) or _unplaced(weights, modules):
        say_once(f"This adapter will work on hf_longctx's model, but not on the stock one, because {obstacle}.")
        return

    targets, saved = set(config["target_modules"]), set(config["modules_to_save"] or ())
    if model.config.num_experts:  # on a stock model, peft takes a bare "up_proj" for the experts' matrices too
        bare = targets & {"gate_proj", "up_proj", "down_proj"}
        mlps = (name.split(".")[-2:] for ours in modules.values() for name in ours if _leaf(name) in bare)
        targets = targets - bare | set(map(".".join, mlps))
    for theirs, ours in modules.items():
        layers, parts = [model.get_submodule(name) for name in ours], [_tensors_of(name, weights) for name in ours]
        has_lora = any(key.startswith("lora_") for part in parts for key in part)
        if has_lora and len(ours) > 1:
            tensors = _fused(layers, parts)
            rank = config["rank_pattern"][_leaf(theirs)] = len(tensors["lora_A.weight"])
            config["alpha_pattern"][_leaf(theirs)] = rank**0.5 if config["use_rslora"] else rank  # a scale of 1
        elif has_lora and _leaf(theirs) in without_lora:
            tensors = _merged(layers[0], parts[0])
            saved.add(theirs)
        else:
            tensors = parts[0]
            if not keep_ours:
                weights = {key: tensor for key, tensor in weights.items() if not key.startswith(f"{PREFIX}{ours[0]}.")}
        if has_lora and _leaf(theirs) != "experts":  # those are target_parameters, of the same names in both
            targets.add(_leaf(theirs) if targets & set(map(_leaf, ours)) else theirs)
        if hasattr(layers[0], "modules_to_save") and _leaf(theirs) not in saved and theirs != ours[0]:
            saved.add(theirs)
        stock |= {f"{PREFIX}{theirs}.{key}": tensor.clone() for key, tensor in tensors.items()}
    with whole_file(path) as new:
        save_file(weights | stock, new, {"format": "pt"})
    config |= {"target_modules": sorted(targets), "modules_to_save": sorted(saved) or None}
    write_json(folder / CONFIG, config)


def _is_not_stock(base: str | None) -> bool:
    """Whether the base is known to be in our format or in mamba_ssm's."""
    try:
        return bool(base) and not reads(files.read_config(str(base), {}).get("model_type"))
    except InputError:  # it is out of reach
        return False


def _obstacle(config: Fields, to_merge: list[nn.Module]) -> str | None:
    """The reason why an adapter with this peft config cannot be rewritten, if there is one."""
    if config["peft_type"] != "LORA" or isinstance(config["target_modules"], str):
        return "it is not a LoRA with a list of targets"
    options = [name for name in _NOT_REWRITTEN if config.get(name)]
    options += [name for name in ("rank_pattern", "alpha_pattern") if any("." in key for key in config[name])]
    if not all(name.startswith("experts.") for name in config.get("target_parameters") or ()):
        options.append("target_parameters")
    if options:
        return f"it uses {options[0]}"
    if any(type(layer.weight) is not nn.Parameter for layer in to_merge if hasattr(layer, "lora_A")):
        return "it adapts a Mamba layer's dt_proj or out_proj that is quantised or sharded"
    return None


def _unplaced(weights: dict[str, Tensor], modules: dict[str, list[str]]) -> str | None:
    """Name a whole weight that the stock model keeps in another form, if the adapter holds one."""
    renamed = tuple(f"{PREFIX}{ours[0]}." for ours in modules.values() if len(ours) == 1)
    others = [key.removeprefix(PREFIX) for key in weights if ".lora_" not in key and not key.startswith(renamed)]
    return f"it holds the whole of {others[0]}" if others else None


def _fused(layers: list["LoraLayer"], parts: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    """One LoRA for layers whose outputs are stacked. Its rank is the sum of theirs, and B is block-diagonal."""
    downs = [part["lora_A.weight"] for part in parts if part]
    ups = [
        part["lora_B.weight"] * layer.scaling["default"] if part else downs[0].new_zeros(layer.out_features, 0)
        for layer, part in zip(layers, parts)
    ]
    return {"lora_A.weight": torch.cat(downs), "lora_B.weight": torch.block_diag(*ups)}


def _merged(layer: "LoraLayer", part: dict[str, Tensor]) -> dict[str, Tensor]:
    """The layer's whole weight with the update added, and its bias."""
    tensors = {name: tensor.cpu() for name, tensor in layer.get_base_layer().state_dict().items()}
    update = part["lora_B.weight"] @ part["lora_A.weight"] * layer.scaling["default"]
    return tensors | {"weight": (tensors["weight"] + update).to(layer.weight.dtype)}


def _tensors_of(module: str, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    start = f"{PREFIX}{module}."
    return {key.removeprefix(start): tensor for key, tensor in weights.items() if key.startswith(start)}


def _leaf(module: str) -> str:
    return module.rpartition(".")[2]
