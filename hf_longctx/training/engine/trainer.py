"""`LongCtxTrainer`, which is `Trainer` with what long packed rows and Mamba layers need."""

import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import DataCollator, PreTrainedModel, TrainingArguments
from transformers.trainer_utils import EvalLoopOutput

from hf_longctx.data.collate import PackingCollator
from hf_longctx.messages import InputError, say_once
from hf_longctx.models.causal_lm import CausalLM, next_labels
from hf_longctx.models.long_rows import CarriedState
from hf_longctx.models.stock.causal_lm import StockCausalLM
from hf_longctx.models.stock.config import StockConfig
from hf_longctx.ops.logprobs import IGNORE
from hf_longctx.training.engine import ranks
from hf_longctx.training.engine.arguments import refuse_for_our_models, refuse_for_stock_class
from hf_longctx.training.engine.packed_rows import add_neftune_noise, check_keeps_documents_apart, document_lengths
from hf_longctx.training.engine.sharded_trainer import ShardedTrainer


def _targets(batch: dict[str, Tensor]) -> Tensor:
    boundaries = ("attention_mask", "position_ids", "seq_idx", "cu_seq_lens_q")
    return next_labels(batch["labels"], *(batch.get(name) for name in boundaries))


class LongCtxTrainer(ShardedTrainer):
    """Adds the right weight-decay groups, an evaluation loss weighted by tokens, and `tokens_per_second` in the log.
    A loss that is not finite stops the run, and resuming passes over a checkpoint that was cut short.

    For one of our causal language models, the default collator is `PackingCollator()`.
    """

    def __init__(
        self,
        model: PreTrainedModel | None = None,
        args: TrainingArguments | None = None,
        data_collator: DataCollator | None = None,
        *rest: object,
        **kwargs: object,
    ) -> None:
        super().__init__(model, args, data_collator, *rest, **kwargs)
        self._is_ours = any(isinstance(module, CausalLM | StockCausalLM) for module in self.model.modules())
        if data_collator is None and self._is_ours:
            self.data_collator = PackingCollator()
        if self._is_ours:
            refuse_for_our_models(self.args)
            refuse_for_stock_class(self.args, self.model.config)
        if isinstance(self.data_collator, PackingCollator) and self.args.n_gpu > 1:  # DataParallel splits by rows
            raise InputError(
                "One process cannot share a packed batch among GPUs. Use torchrun or CUDA_VISIBLE_DEVICES."
            )
        self._tokens: Tensor | int = 0  # trained on since the last log line
        self._since: float | None = None
        self._eval_sums = torch.zeros(2, dtype=torch.float64)  # of the loss and of the predicted tokens

        self._chunk_size, size = getattr(self.args, "chunk_size", None), getattr(self.args, "sequence_parallel_size", 1)
        self._carried = CarriedState() if getattr(self.args, "carry_state", False) else None
        if (self._chunk_size or self._carried or size > 1) and not (self._is_ours and self._model_has_the_loss()):
            raise InputError("chunk_size, carry_state and sequence_parallel_size need one of our models and its loss.")
        if isinstance(self.data_collator, PackingCollator) and not self._is_ours:
            check_keeps_documents_apart(self.model)
        self._noise_alpha = self.args.neftune_noise_alpha if self._is_ours else None
        if self._noise_alpha:
            if self._chunk_size or size > 1:
                raise InputError("neftune_noise_alpha goes with neither chunk_size nor sequence_parallel_size.")
            self.neftune_noise_alpha = None  # Trainer's own noise would shrink with the length of the whole row
        self._sequence_group = dist.new_subgroups(size)[0] if size > 1 else None
        if self.is_fsdp_enabled and self._is_ours:
            ranks.shard(self.model, self.accelerator)

    def training_step(self, model: nn.Module, inputs: dict[str, Tensor], num_items_in_batch: Any = None) -> Tensor:
        self._since = self._since or time.perf_counter()
        if num_items_in_batch is not None and not num_items_in_batch:
            say_once("A training step had no labels, so it taught nothing. Were they all masked, or cut off?")
        if (mask := inputs.get("attention_mask")) is not None:
            self._tokens += mask.count_nonzero()
        elif "input_ids" in inputs:
            self._tokens += inputs["input_ids"].numel()
        if (group := self._sequence_group) is None:
            options = {"chunk_size": self._chunk_size, "carried_state": self._carried}
            given = {name: value for name, value in options.items() if value}
            return super().training_step(model, {**inputs, **given}, num_items_in_batch)
        # Every rank of the group returns each batch's loss, so each counts for a part.
        step, count = super().training_step, num_items_in_batch * group.size()
        losses = [step(model, batch | {"sequence_group": group}, count) for batch in ranks.batches_of(group, inputs)]
        return torch.stack(losses).sum()

    def compute_loss(self, model: nn.Module, inputs: dict[str, Tensor], *args: object, **kwargs: object) -> Any:
        if self._is_ours and self.label_smoother and not self.compute_loss_func and "labels" in inputs:
            shifts = isinstance(self.model.config, StockConfig)  # Trainer does that only for transformers' own models
            inputs = {**inputs, "labels": _targets(inputs).roll(int(shifts), 1)}
        if not (self._noise_alpha and model.training):
            return super().compute_loss(model, inputs, *args, **kwargs)
        alpha, lengths = self._noise_alpha, document_lengths(inputs)
        table = self.model.get_input_embeddings()
        with table.register_forward_hook(lambda _, __, output: add_neftune_noise(output, alpha, lengths)):
            return super().compute_loss(model, inputs, *args, **kwargs)

    def _model_has_the_loss(self) -> bool:
        return self.compute_loss_func is None and self.label_smoother is None

    def _save_rng_state(self, output_dir: str) -> None:
        """Also save the carried state. Each rank calls this before the first marks the checkpoint as whole."""
        super()._save_rng_state(output_dir)
        if self._carried is not None:
            torch.save(self._carried.states, Path(output_dir, f"carried_state_{self.args.process_index}.pt"))
        self.accelerator.wait_for_everyone()

    def _load_rng_state(self, checkpoint: str | None) -> None:
        super()._load_rng_state(checkpoint)
        if self._carried is not None and checkpoint is not None:
            path = Path(checkpoint, f"carried_state_{self.args.process_index}.pt")
            self._carried.states = torch.load(path, self.args.device, weights_only=True) if path.is_file() else {}

    def log(self, logs: dict[str, float], *args: object, **kwargs: object) -> None:
        if "loss" in logs and self._since is not None:
            tokens = self.accelerator.reduce(torch.as_tensor(self._tokens, device=self.args.device), "sum")
            logs["tokens_per_second"] = int(tokens) / (time.perf_counter() - self._since)
        self._tokens, self._since = 0, None  # an evaluation also logs, so its time is not counted
        super().log(logs, *args, **kwargs)

    def prediction_step(
        self, model: nn.Module, inputs: dict[str, Any], prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        if not self._is_ours or inputs.get("labels") is None:
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
        if prediction_loss_only and self._model_has_the_loss():
            inputs = {**inputs, "skip_logits": True, "chunk_size": self._chunk_size}
        tokens = (_targets(inputs) != IGNORE).sum()
        # Trainer divides by its own count of labels, which knows nothing of boundaries.
        counted = self._get_num_items_in_batch([inputs], self.args.device)
        loss, logits, labels = super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
        shared_by = self.args.world_size if self.args.average_tokens_across_devices else 1
        total = loss * (tokens if counted is None else counted.flatten()[0] / shared_by)
        self._eval_sums += torch.tensor([float(total), float(tokens)], dtype=torch.float64)
        return loss, logits, labels

    def evaluation_loop(self, *args: object, metric_key_prefix: str = "eval", **kwargs: object) -> EvalLoopOutput:
        self._eval_sums.zero_()
        output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        total, tokens = self.accelerator.reduce(self._eval_sums.float().to(self.args.device), "sum").tolist()
        if tokens:
            output.metrics[f"{metric_key_prefix}_loss"] = total / tokens
        return output
