"""DPO through TRL, on pairs that are tokenised already."""

import dataclasses
from copy import deepcopy
from typing import Any

from datasets import Dataset
from datasets.fingerprint import Hasher
from transformers import PreTrainedTokenizerBase

from hf_longctx.compat import CHECKPOINTING
from hf_longctx.messages import InputError, say_once, unknown
from hf_longctx.models.causal_lm import CausalLM
from hf_longctx.training.arguments import LONG_ROW_OPTIONS, LongCtxTrainingArguments
from hf_longctx.training.careful import CarefulTrainer
from hf_longctx.training.recipe import Stage

try:
    from trl import DPOConfig, DPOTrainer
except ModuleNotFoundError as error:
    raise InputError('DPO needs TRL. Install the dpo extra: pip install ".[dpo]"') from error


class _Trainer(CarefulTrainer, DPOTrainer):
    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        return dataset


def dpo_arguments(stage: Stage) -> DPOConfig:
    own = {f.name for f in dataclasses.fields(DPOConfig)} - stage.arguments.keys() - {"max_length"}
    for name in (stage.recipe.dpo_params or {}).keys() - own:
        raise unknown("key of dpo_params", name, sorted(own))
    usual = LongCtxTrainingArguments(**stage.arguments)
    if usual.fsdp:
        raise InputError("DPO runs under DDP only. Set fsdp: false in its stage.")
    if usual.chunk_size or usual.carry_state or usual.sequence_parallel_size > 1:
        say_once("DPO reads each pair whole, so chunk_size, carry_state and sequence_parallel_size do not apply to it.")
    shared = {name: value for name, value in stage.arguments.items() if name not in LONG_ROW_OPTIONS}
    shared |= {"gradient_checkpointing": None, "logging_first_step": True, "bf16": usual.bf16}
    shared |= {
        name: getattr(usual, name) for name in (CHECKPOINTING, f"{CHECKPOINTING}_kwargs", "dataloader_pin_memory")
    }
    try:  # pairs that are too long are dropped beforehand; TRL would cut their answers
        return DPOConfig(**shared, **stage.recipe.dpo_params or {}, max_length=None)
    except (ValueError, TypeError) as error:
        raise InputError(f"dpo_params: {error}") from error


def _keyed_by_config(pairs: Any, model: CausalLM) -> Any:
    """TRL caches the reference's scores by the data and the weights. An extension changes neither."""
    if not isinstance(pairs, Dataset):
        return pairs
    key = Hasher.hash((pairs._fingerprint, model.config.to_json_string()))
    return pairs.select(range(len(pairs)), new_fingerprint=key)


def dpo_trainer(
    model: CausalLM, args: DPOConfig, pairs: Any, held_out: Any, tokenizer: PreTrainedTokenizerBase, lora: Any
) -> Any:
    """The reference is the model as it is now. Left to itself, TRL would load the one it began as."""
    reference = None if lora else deepcopy(model)  # with LoRA, the model without its adapter
    if args.precompute_ref_log_probs:
        pairs, held_out = (_keyed_by_config(data, model) for data in (pairs, held_out))
    data = {"train_dataset": pairs, "eval_dataset": held_out, "processing_class": tokenizer}
    return _Trainer(model, reference, args, **data, peft_config=lora)
