"""`Trainer`, with what long packed rows and Mamba layers need."""

import time
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import Trainer

from hf_longctx.checkpoints.adapter import save_adapter_base
from hf_longctx.data.collate import PackingCollator
from hf_longctx.layers.norm import Norm
from hf_longctx.messages import InputError
from hf_longctx.models.causal_lm import CausalLM, next_labels
from hf_longctx.ops.logprobs import IGNORE
from hf_longctx.training.resume import last_whole_checkpoint

_UNDECAYED = ("A_log", "D")  # decay would pull the state's time scales and the skip connection towards nothing


class CarefulTrainer(Trainer):
    """What holds under any loss: the weight-decay groups, and checkpoints that can be trusted."""

    def get_decay_parameter_names(self, model: nn.Module) -> list[str]:
        norms = {id(p) for module in model.modules() if isinstance(module, Norm) for p in module.parameters()}
        spared = {n for n, p in model.named_parameters() if id(p) in norms or n.rpartition(".")[2] in _UNDECAYED}
        return [name for name in super().get_decay_parameter_names(model) if name not in spared]

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        """`True` resumes from the last whole checkpoint, and from the start if there is none."""
        if resume_from_checkpoint is True:
            with self.args.main_process_first(local=self.args.save_on_each_node):
                resume_from_checkpoint = last_whole_checkpoint(Path(self.args.output_dir))
        output = super().train(resume_from_checkpoint, *args, **kwargs)
        self._check_weights()
        return output

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        loss = super().training_step(*args, **kwargs)
        if not loss.isfinite():
            self._stop(f"The loss is {float(loss)} in step {self.state.global_step + 1}")
        return loss

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self._check_weights()
        super()._save_checkpoint(*args, **kwargs)

    def _save(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        super()._save(output_dir, *args, **kwargs)
        if self.args.should_save:
            save_adapter_base(self.model, output_dir or self.args.output_dir)

    def _check_weights(self) -> None:
        """A finite loss can still have a gradient that is not."""
        if not all(bool(p.isfinite().all()) for p in self.model.parameters() if p.requires_grad):
            self._stop(f"Some weights are not finite after step {self.state.global_step}")

    def _stop(self, fault: str) -> NoReturn:
        raise InputError(f"{fault}, so training stopped, with its checkpoints unspoilt. Try a lower learning_rate.")


class LongCtxTrainer(CarefulTrainer):
    """Adds the right weight-decay groups, an evaluation loss weighted by tokens, and `tokens_per_second` in the log.
    A loss that is not finite stops the run, and resuming passes over a checkpoint that was cut short.

    For one of our causal language models, the default collator is `PackingCollator()`.
    """

    def __init__(
        self, model: Any = None, args: Any = None, data_collator: Any = None, *rest: Any, **kwargs: Any
    ) -> None:
        super().__init__(model, args, data_collator, *rest, **kwargs)
        self._is_ours = any(isinstance(module, CausalLM) for module in self.model.modules())
        if data_collator is None and self._is_ours:
            self.data_collator = PackingCollator()
        self._tokens = 0  # trained on since the last log line
        self._since: float | None = None
        self._eval_sums = torch.zeros(2, dtype=torch.float64)  # of the loss and of the predicted tokens

    def training_step(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Tensor:
        self._since = self._since or time.perf_counter()
        if (mask := inputs.get("attention_mask")) is not None:
            self._tokens += mask.count_nonzero()
        elif "input_ids" in inputs:
            self._tokens += inputs["input_ids"].numel()
        return super().training_step(model, inputs, *args, **kwargs)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs and self._since is not None:
            tokens = self.accelerator.reduce(torch.as_tensor(self._tokens, device=self.args.device), "sum")
            logs["tokens_per_second"] = int(tokens) / (time.perf_counter() - self._since)
        self._tokens, self._since = 0, None  # an evaluation also logs, so its time is not counted
        super().log(logs, *args, **kwargs)

    def prediction_step(
        self, model: nn.Module, inputs: dict[str, Any], prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[Any, ...]:
        if not self._is_ours or inputs.get("labels") is None:
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
        if prediction_loss_only and self.compute_loss_func is None and self.label_smoother is None:
            inputs = {**inputs, "skip_logits": True}
        names = ("attention_mask", "position_ids", "seq_idx", "cu_seq_lens_q")
        tokens = (next_labels(inputs["labels"], *(inputs.get(name) for name in names)) != IGNORE).sum()
        # Trainer divides by its own count of labels, which knows nothing of boundaries.
        counted = self._get_num_items_in_batch([inputs], self.args.device)
        loss, logits, labels = super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
        shared_by = self.args.world_size if self.args.average_tokens_across_devices else 1
        total = loss * (tokens if counted is None else counted.flatten()[0] / shared_by)
        self._eval_sums += torch.tensor([float(total), float(tokens)], dtype=torch.float64)
        return loss, logits, labels

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        self._eval_sums.zero_()
        output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        total, tokens = self.accelerator.reduce(self._eval_sums.float().to(self.args.device), "sum").tolist()
        if tokens:
            output.metrics[f"{metric_key_prefix}_loss"] = total / tokens
        return output
