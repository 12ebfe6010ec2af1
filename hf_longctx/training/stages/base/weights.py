"""Loads a stage's model, and saves it as plain weights. A model that was sharded or quantised is never held whole."""

import copy
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainingArguments

from hf_longctx.checkpoints.by_layer import Weights, open_in_4_bits, open_unread, save_by_layer
from hf_longctx.checkpoints.load import from_checkpoint
from hf_longctx.checkpoints.output import save
from hf_longctx.checkpoints.quantised import stored_bits, unquantised
from hf_longctx.checkpoints.stock import random_model
from hf_longctx.models.decoder import Decoder
from hf_longctx.models.extension import extension_fields, set_fields
from hf_longctx.outputs.whole import whole_folder
from hf_longctx.training.edits.edit import Edit
from hf_longctx.training.engine import ranks
from hf_longctx.training.engine.phases import PhaseRunner
from hf_longctx.training.stages.base.plan import StagePlan


def weight_dtype(plan: StagePlan, device: torch.device) -> str:
    """Choose the weights' type. Small updates vanish in half precision, and most CPUs are faster in float32."""
    stage = plan.stage
    trains_own_weights = not stage.freezes_weights() or bool((lora := stage.lora()) and lora.also_train)
    return "float32" if stage.dtype == "auto" and (device.type == "cpu" or trains_own_weights) else stage.dtype


def load_model(plan: StagePlan, args: TrainingArguments) -> PreTrainedModel:
    """Load the stage's model onto the device. One that is to be sharded stays on the host, with its layers unread."""
    device, start = args.device, plan.start
    dtype = weight_dtype(plan, device)
    if args.fsdp and plan.stage.reads_by_layer:
        return _random_model(plan, dtype) if start is None else open_unread(start, dtype)
    if start is None:
        model = _random_model(plan, dtype)
        if plan.bits:
            return from_checkpoint(model, copy=False, dtype=dtype, device_map=device, load_in_4bit=True)
        return model.to(device)
    if _is_quantised_on_loading(plan):
        return open_in_4_bits(start, dtype, device)
    if plan.bits:
        return from_checkpoint(start, dtype=dtype, device_map=device)
    return from_checkpoint(start, dtype=dtype).to(device)


def _random_model(plan: StagePlan, dtype: str) -> PreTrainedModel:
    config = unquantised(plan.original)
    return random_model(config, config.dtype if dtype == "auto" else getattr(torch, dtype))


def save_trained(runner: PhaseRunner, plan: StagePlan, tokenizer: PreTrainedTokenizerBase, writes: bool) -> None:
    """Save the runner's model with its edit merged, and leave it fit to be measured. Every rank must call this."""
    trained, edit = runner.model, runner.edit
    if plan.bits and writes and Decoder(trained).has_adapter:
        with whole_folder(plan.folder / "adapter") as folder:
            trained.save_pretrained(folder)

    is_sharded = ranks.is_sharded(trained)
    is_rounded = _is_quantised_on_loading(plan) or (trained.dtype != torch.float32 and not plan.bits)
    if edit is not None and (is_sharded or is_rounded):
        if weights := ranks.gather_trained(trained, keep=writes):
            _save(*edit.merge_by_layer(_on_plain_base(trained, edit, weights, plan)), plan, tokenizer)
    elif is_sharded:
        if layers := ranks.gather_by_layer(trained, keep=writes):
            _save(trained, layers, plan, tokenizer)
    else:
        merged = runner.detach(merge=True)
        if writes:
            _save(merged, None, plan, tokenizer)


def measured_folder(plan: StagePlan) -> Path:
    """The folder of the model that the stage has measured. An adapter on 4 bits is not quite the merged model."""
    return plan.folder / "adapter" if _is_quantised_on_loading(plan) else plan.folder


def _is_quantised_on_loading(plan: StagePlan) -> bool:
    return plan.stage.quantises() and not stored_bits(plan.config)


@torch.no_grad()
def _on_plain_base(trained: PreTrainedModel, edit: Edit, weights: Weights, plan: StagePlan) -> PreTrainedModel:
    """Put the edit's weights on the stage's checkpoint in float32, whose layers are still unread."""
    assert plan.start is not None  # a new architecture takes no edit
    model = open_unread(plan.start, "float32")
    set_fields(model.config, extension_fields(trained.config))
    model.config.update({"use_cache": True, "history": trained.config.history})
    model.generation_config = trained.generation_config
    edited = copy.copy(edit).attach(model.requires_grad_(False))
    for name, parameter in edited.named_parameters():
        if parameter.requires_grad:
            parameter.copy_(weights[name])
    return edited


def _save(
    model: PreTrainedModel, layers: Iterable[Weights] | None, plan: StagePlan, tokenizer: PreTrainedTokenizerBase
) -> None:
    """Write the model's own weights, or else those of `layers` as they come."""
    with whole_folder(plan.folder) as folder:

        def save_part(weights: Weights) -> None:
            model.save_pretrained(folder, state_dict=weights)

        write = None if layers is None else partial(save_by_layer, model, layers, folder, save_part)
        save(model, tokenizer, folder, plan.length, write)
