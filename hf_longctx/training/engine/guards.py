"""Keeps training from spoiling weights: by rounding their updates away, by decay, or by values that are not finite."""

from typing import NoReturn

import torch
from torch import Tensor, nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_longctx.layers.block import FEED_FORWARDS, MIXERS
from hf_longctx.layers.norm import Norm
from hf_longctx.messages import InputError, logger

_HALF = (torch.bfloat16, torch.float16)


def cast_for_training(model: nn.Module, args: TrainingArguments) -> None:
    """Cast the model to float32 if weights in half precision would be trained, unless the arguments keep them.

    bfloat16 rounds away any update below 0.4% of a weight, and in float16 Adam's small numbers become zero.
    """
    trained = {parameter.dtype for parameter in model.parameters() if parameter.requires_grad}
    kept = {torch.bfloat16} if getattr(args, "keep_bf16_weights", False) else set()
    if trained.isdisjoint(set(_HALF) - kept):
        return
    logger.warning("The model is cast to float32, since half precision would round its updates away.")
    for parameter in model.parameters():  # `model.float()` is refused for a quantised model
        if parameter.dtype in _HALF:
            parameter.data = parameter.data.float()


def undecayed_names(model: nn.Module) -> set[str]:
    """Return the names of the parameters that belong to a norm, or that a spec spares from weight decay.

    Every spec is asked, since a model that has none may still hold Mamba's parameters under the same names.
    """
    spared = {name for spec in (*MIXERS.values(), *FEED_FORWARDS.values()) for name in spec.undecayed}
    norms = {id(p) for module in model.modules() if isinstance(module, Norm) for p in module.parameters()}
    return {name for name, p in model.named_parameters() if id(p) in norms or name.rpartition(".")[2] in spared}


def check_loss(loss: Tensor, state: TrainerState) -> None:
    if not loss.isfinite():
        _stop(f"The loss is {float(loss)} in step {state.global_step + 1}")


class FiniteWeights(TrainerCallback):
    """Stops the run before it saves or returns weights that are not finite. A finite loss can have such a gradient."""

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, model: nn.Module, **_: object
    ) -> None:
        may_save = control.should_save or control.should_evaluate  # an evaluation may find a new best model
        if may_save or control.should_training_stop:
            trained = (getattr(p, "_local_tensor", p) for p in model.parameters() if p.requires_grad)  # its shard
            if not all(bool(parameter.isfinite().all()) for parameter in trained):
                _stop(f"Some weights are not finite after step {state.global_step}")

    on_epoch_end = on_step_end


def _stop(fault: str) -> NoReturn:
    raise InputError(f"{fault}, so training stopped, with its checkpoints unspoilt. Try a lower learning_rate.")
