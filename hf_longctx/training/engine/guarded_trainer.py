"""The base of our trainers, which guards the weights and the checkpoints under any loss."""

from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers.trainer_utils import TrainOutput

from hf_longctx.layers.norm import Norm
from hf_longctx.messages import InputError, say_once
from hf_longctx.training.engine.publishing_trainer import PublishingTrainer
from hf_longctx.training.recipe.resume import last_whole_checkpoint

_UNDECAYED = ("A_log", "D")  # decay would pull the state's time scales and the skip connection towards nothing


class GuardedTrainer(PublishingTrainer):
    """Decays only matrices, stops at values that are not finite, and resumes only from whole checkpoints."""

    def get_decay_parameter_names(self, model: nn.Module) -> list[str]:
        norms = {id(p) for module in model.modules() if isinstance(module, Norm) for p in module.parameters()}
        spared = {n for n, p in model.named_parameters() if id(p) in norms or n.rpartition(".")[2] in _UNDECAYED}
        return [name for name in super().get_decay_parameter_names(model) if name not in spared]

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: object, **kwargs: object) -> TrainOutput:
        """Train. With `True`, resume from the last whole checkpoint, or start afresh if there is none."""
        self._check_precision()
        if resume_from_checkpoint is True:
            with self.args.main_process_first(local=self.args.save_on_each_node):
                resume_from_checkpoint = last_whole_checkpoint(Path(self.args.output_dir))
        output = super().train(resume_from_checkpoint, *args, **kwargs)
        self._check_weights()
        return output

    def _run_epoch(self, *args: object, **kwargs: object) -> None:
        """Skip the epoch if the run is over. `Trainer` would take one more step after resuming from the last."""
        if self.state.global_step < self.state.max_steps:
            super()._run_epoch(*args, **kwargs)

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        loss = super().training_step(*args, **kwargs)
        if not loss.isfinite():
            self._stop(f"The loss is {float(loss)} in step {self.state.global_step + 1}")
        return loss

    def _save_checkpoint(self, *args: object, **kwargs: object) -> None:
        self._check_weights()
        super()._save_checkpoint(*args, **kwargs)

    def _check_precision(self) -> None:
        """Check the weights' type, in which the optimiser works unless FSDP or DeepSpeed keeps copies in float32."""
        if self.is_deepspeed_enabled or self.is_fsdp_enabled:
            return
        trained = {p.dtype for p in self.model.parameters() if p.requires_grad}
        advice = "Load the model in float32, and set bf16 or fp16 for mixed precision."
        if torch.float16 in trained:
            raise InputError(f"Weights cannot be trained in float16, where Adam's small numbers become zero. {advice}")
        if torch.bfloat16 in trained:
            say_once(f"The weights are in bfloat16, which rounds away updates below 0.4% of a weight. {advice}")

    def _check_weights(self) -> None:
        """Stop if a weight is not finite, as happens when a finite loss has a gradient that is not."""
        trained = (getattr(p, "_local_tensor", p) for p in self.model.parameters() if p.requires_grad)  # its shard
        if not all(bool(p.isfinite().all()) for p in trained):
            self._stop(f"Some weights are not finite after step {self.state.global_step}")

    def _stop(self, fault: str) -> NoReturn:
        raise InputError(f"{fault}, so training stopped, with its checkpoints unspoilt. Try a lower learning_rate.")
