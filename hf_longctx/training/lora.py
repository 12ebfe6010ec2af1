"""LoRA through peft."""

from typing import Any

from torch import nn

from hf_longctx.messages import unknown
from hf_longctx.models.causal_lm import CausalLM


def add_lora(model: CausalLM, rank: int, alpha: float | None = None, targets: list[str] | None = None) -> Any:
    """By default on every linear layer of the blocks, with `alpha` twice the rank."""
    from peft import LoraConfig, get_peft_model

    linear = {name.rpartition(".")[2] for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    for target in targets or []:
        if target not in linear:
            raise unknown("LoRA target", target, sorted(linear))
    modules = targets or sorted(linear - {"lm_head"})
    config = LoraConfig(r=rank, lora_alpha=alpha or 2 * rank, target_modules=modules, task_type="CAUSAL_LM")
    return get_peft_model(model, config)
