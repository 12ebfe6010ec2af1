"""Saves a stage's trained model as plain weights. A model that was sharded or quantised is never held whole."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainingArguments

from hf_longctx.checkpoints.adapters.adapter import ready_to_merge, saving_adapter
from hf_longctx.checkpoints.by_layer import Weights, merged_by_layer, save_by_layer
from hf_longctx.checkpoints.output import save
from hf_longctx.checkpoints.quantised import stored_bits
from hf_longctx.models.extension import set_extension
from hf_longctx.training.edits.lora import with_lora
from hf_longctx.training.engine import ranks
from hf_longctx.training.recipe.stage import StagePlan


def save_trained(
    trained: PreTrainedModel, plan: StagePlan, args: TrainingArguments, tokenizer: PreTrainedTokenizerBase
) -> PreTrainedModel:
    """Save the model, with any adapter merged, and return a model to measure. Every rank must call this."""
    has_lora, writes = bool(plan.recipe.lora_rank), args.should_save
    if plan.bits and writes:
        with saving_adapter(trained, plan.folder / "adapter"):
            trained.save_pretrained(plan.folder / "adapter")

    if not args.fsdp and not _has_plain_base(plan):
        trained = ready_to_merge(trained).merge_and_unload() if has_lora else trained
        if writes:
            save(trained, tokenizer, plan.folder, plan.length)
    elif not has_lora:
        if layers := ranks.gather_by_layer(trained, keep=writes):
            _save_layers(trained, layers, plan, tokenizer)
    elif weights := ranks.gather_adapter(trained, keep=writes):
        _save_layers(*merged_by_layer(_on_plain_base(trained, weights, plan, args)), plan, tokenizer)
    return trained


def measured_folder(plan: StagePlan) -> Path:
    """The folder of the model that the stage has measured. An adapter on 4 bits is not quite the merged model."""
    return plan.folder / "adapter" if _has_plain_base(plan) else plan.folder


def _has_plain_base(plan: StagePlan) -> bool:
    """Whether the weights were quantised on loading."""
    return plan.recipe.load_in_4bit and not stored_bits(plan.config)


@torch.no_grad()
def _on_plain_base(
    trained: PreTrainedModel, weights: Weights, plan: StagePlan, args: TrainingArguments
) -> PreTrainedModel:
    """Put the adapter's weights on the stage's checkpoint, whose layers are still unread."""
    model = plan.load_model(args.device, by_layer=True)
    if plan.extension:
        set_extension(model, **plan.extension)
    model.config.update({"use_cache": True, "history": trained.config.history})
    model.generation_config = trained.generation_config
    adapted = with_lora(plan.recipe, model)
    for name, parameter in adapted.named_parameters():
        if parameter.requires_grad:
            parameter.copy_(weights[name])
    return adapted


def _save_layers(
    model: PreTrainedModel, layers: Iterable[Weights], plan: StagePlan, tokenizer: PreTrainedTokenizerBase
) -> None:
    def save_part(weights: Weights) -> None:
        model.save_pretrained(plan.folder, state_dict=weights)

    save(model, tokenizer, plan.folder, plan.length, partial(save_by_layer, model, layers, plan.folder, save_part))
