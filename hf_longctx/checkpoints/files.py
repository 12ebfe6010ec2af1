"""Finds and opens a checkpoint's files, in a folder or on the Hub."""

import json
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import GenerationConfig, PreTrainedConfig
from transformers.modeling_utils import load_state_dict
from transformers.utils import cached_file

from hf_longctx.checkpoints.families.family import Fields
from hf_longctx.messages import InputError
from hf_longctx.models.internals import optional_file as find

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
HubOptions = Mapping[str, Any]  # those of a call, which go to huggingface_hub as they are


def check_source(source: str) -> None:
    if Path(source).is_file():
        raise InputError(f"{source} is a file. Give the checkpoint's folder.")
    if not Path(source).is_dir():
        try:
            validate_repo_id(source)
        except HFValidationError:
            raise InputError(f"There is no folder {source}.") from None


def read_config(source: str, hub: HubOptions) -> Fields:
    check_source(source)
    try:
        config, _ = PreTrainedConfig.get_config_dict(source, **hub)
    except OSError as error:
        raise InputError(f"Cannot load {source}: {str(error).splitlines()[0]}") from error
    if not config:
        raise InputError(f"{source} has no config.json.")
    return config


def read_generation_config(source: str, hub: HubOptions) -> GenerationConfig:
    if find(source, "generation_config.json", hub):
        return GenerationConfig.from_pretrained(source, **hub)
    return GenerationConfig.from_model_config(read_config(source, hub))


def read_weights(source: str, hub: HubOptions, variant: str | None = None) -> dict[str, Tensor]:
    """Open the weights. They are mapped from their files, so they take no memory. A pickle may hold tensors only."""
    tag = f".{variant}" if variant else ""
    for stem, suffix in (("model", "safetensors"), ("pytorch_model", "bin")):
        names = [f"{stem}{tag}.{suffix}"]
        if not find(source, names[0], hub):
            if not (index := find(source, f"{stem}.{suffix}.index{tag}.json", hub)):
                continue
            names = sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values()))
        return {key: tensor for name in names for key, tensor in _open(cached_file(source, name, **hub)).items()}
    raise InputError(f"{source} has no weights: neither model{tag}.safetensors nor pytorch_model{tag}.bin.")


def names_in(path: Path) -> list[str]:
    """The names of the tensors in a safetensors file."""
    with safe_open(path, "pt") as file:
        return list(file.keys())


def _open(path: str) -> dict[str, Tensor]:
    try:
        return load_state_dict(path, weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError(f"{path} is damaged or holds more than tensors, so it is not safe to open.") from error
    except (SafetensorError, RuntimeError, EOFError) as error:
        raise InputError(f"{path} is damaged or incomplete: {error}") from error
