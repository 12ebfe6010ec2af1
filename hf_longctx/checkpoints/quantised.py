"""Weights in 4 or 8 bits, through bitsandbytes: quantised on loading, or stored that way."""

import re
from collections.abc import Callable
from copy import deepcopy
from importlib.util import find_spec

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig, PreTrainedConfig

from hf_longctx.checkpoints.families.family import Family, Fields, require
from hf_longctx.messages import InputError
from hf_longctx.models.config import BackboneConfig

Weights = dict[str, Tensor]
_SCALES = re.compile(r"(.*)\.(weight\.(?:(?:nested_)?(?:absmax|quant_map)|quant_state\.\w+)|SCB|weight_format)")


def check_bitsandbytes() -> None:
    if not find_spec("bitsandbytes"):
        raise InputError('Quantised weights need bitsandbytes. Install the qlora extra: pip install ".[qlora]"')


def four_bits(dtype: torch.dtype) -> BitsAndBytesConfig:
    """The settings of QLoRA (Dettmers et al., 2023): NormalFloat, with its scales quantised too."""
    check_bitsandbytes()
    options = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": dtype}
    return BitsAndBytesConfig(load_in_4bit=True, **options)


def packed(name: str, weight: Tensor, settings: BitsAndBytesConfig, device: torch.device) -> Weights:
    """Quantise a linear layer's weight to 4 bits. Return it and its scales, as a checkpoint stores them."""
    from bitsandbytes.nn import Params4bit

    options = {"quant_type": settings.bnb_4bit_quant_type, "compress_statistics": settings.bnb_4bit_use_double_quant}
    small = Params4bit(weight, requires_grad=False, **options).to(device)
    return {name: small.data} | {f"{name}.{key}": t for key, t in small.quant_state.as_dict(packed=True).items()}


def stored_bits(config: PreTrainedConfig | Fields) -> int | None:
    """4 or 8, if bitsandbytes has quantised the model of this config."""
    fields = config if isinstance(config, dict) else config.to_dict()
    stated = fields.get("quantization_config") or {}
    is_theirs = stated.get("quant_method", "bitsandbytes") == "bitsandbytes"
    return next((bits for bits in (4, 8) if is_theirs and stated.get(f"load_in_{bits}bit")), None)


def is_quantised(model: nn.Module) -> bool:
    return getattr(model, "quantization_method", None) == "bitsandbytes"


def unquantised(config: PreTrainedConfig) -> PreTrainedConfig:
    """A copy of the config, for the same model with plain weights."""
    plain = deepcopy(config)
    vars(plain).pop("quantization_config", None)
    return plain


def keep_trainable(model: nn.Module) -> None:
    """On a CPU with AVX-512, a layer's first pass in evaluation would repack it in a form that has no backward."""
    for module in model.modules():
        if getattr(module, "support_avx512bf16_for_cpu", False):
            module.support_avx512bf16_for_cpu = False  # type: ignore[assignment]


def convert_packed(
    family: Family, config: BackboneConfig, theirs: Weights, convert: Callable[[Weights], Weights]
) -> Weights:
    """Rename weights of which some are packed, each with its scales. `convert` renames and checks unpacked ones."""
    check_bitsandbytes()
    theirs, expected = family.tidy(theirs), family.weights(config)
    scales = {name: found for name in theirs if (found := _SCALES.fullmatch(name))}
    plain, quantised = {name: tensor for name, tensor in theirs.items() if name not in scales}, Weights()
    for name, found in scales.items():
        weight = f"{found[1]}.weight"
        require(len(expected.get(weight, ())) == 1, f"a quantised {found[1]} that must be split or joined")
        if weight not in theirs:
            raise InputError(f"The checkpoint lacks the weights {weight}.")
        ((ours, shape),) = expected[weight].items()
        plain[weight] = torch.empty(shape, device="meta")
        quantised |= {ours: theirs[weight], f"{ours.removesuffix('weight')}{found[2]}": theirs[name]}
    weights = convert(plain)
    skipped = [name.removesuffix(".weight") for name, t in weights.items() if t.ndim == 2 and name not in quantised]
    skipped += [] if "lm_head.weight" in weights else ["lm_head"]  # it is tied
    config.quantization_config = config.quantization_config | {"llm_int8_skip_modules": skipped}
    return weights | quantised
