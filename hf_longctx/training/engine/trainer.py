"""`LongCtxTrainer`, the one trainer: `Trainer` with what long packed rows, Mamba layers and other losses need."""

import contextlib
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from huggingface_hub import CommitInfo
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import DataCollator, PreTrainedModel, ProgressCallback, Trainer, TrainingArguments
from transformers.trainer_utils import EvalLoopOutput, TrainOutput

from hf_longctx.compat import enable_cpu_fsdp
from hf_longctx.data.collate import PackingCollator
from hf_longctx.hub.folder import FACTS, update_card
from hf_longctx.messages import InputError, draws_bars, say_once
from hf_longctx.models import features
from hf_longctx.models.decoder import Decoder
from hf_longctx.models.long_rows import CarriedState
from hf_longctx.ops.logprobs import IGNORE
from hf_longctx.training.engine import guards, publishing, ranks
from hf_longctx.training.engine.arguments import long_row_features, refuse_for_our_models
from hf_longctx.training.engine.checkpoints import TimedCheckpoints, last_whole_checkpoint, steps_taken
from hf_longctx.training.engine.history import History
from hf_longctx.training.engine.losses import Loss, as_forward_pass, batch_of
from hf_longctx.training.engine.packed_rows import add_neftune_noise, document_lengths, targets_of
from hf_longctx.training.engine.progress import LossParts, ProgressLines, Throughput

Batch = dict[str, Any]


class LongCtxTrainer(Trainer):
    """Adds the right weight-decay groups, an evaluation loss weighted by tokens, and `tokens_per_second` in the log.
    A loss that is not finite stops the run, and resuming passes over a checkpoint that was cut short.

    One of our models also gets its history and its card. For a causal language model of ours, the default collator
    is `PackingCollator()`. A `loss` takes the place of the model's own.
    """

    compute_loss_func: Callable[..., Tensor] | None

    def __init__(
        self,
        model: PreTrainedModel | None = None,
        args: TrainingArguments | None = None,
        data_collator: DataCollator | None = None,
        *rest: object,
        loss: Loss | None = None,
        **kwargs: object,
    ) -> None:
        super().__init__(model, args, data_collator, *rest, **kwargs)
        self._loss = loss
        self._is_ours = Decoder(self.model).supports("packing")
        if data_collator is None and self._is_ours:
            self.data_collator = PackingCollator()
        self._check_settings()
        self._set_up_loss()
        self._add_callbacks()

        self._throughput = Throughput()
        self._parts = {"train": LossParts(), "eval": LossParts()}
        self._eval_sums = torch.zeros(2, dtype=torch.float64)  # of the loss and of the predicted tokens
        self._resumed_steps = 0
        self._shards: list[list[Tensor]] = []  # the parameters of each of the optimiser's groups
        if self.is_fsdp_enabled and self._is_ours:
            guards.cast_for_training(self.model, self.args)
            ranks.shard(self.model, self.accelerator)

    @property
    def _has_card(self) -> bool:
        return features.supports(getattr(self.model, "config", None), "history")

    # Setting up

    def _check_settings(self) -> None:
        decoder = Decoder(self.model)
        if self._is_ours:
            refuse_for_our_models(self.args)
        for feature in long_row_features(self.args):
            decoder.require(feature)
            if self.compute_loss_func or self.label_smoother:
                raise InputError(f"{feature} needs the model's own loss, without label smoothing.")
            if self.args.neftune_noise_alpha and feature != "carry_state":
                raise InputError(f"neftune_noise_alpha does not go with {feature}.")
        if not isinstance(self.data_collator, PackingCollator):
            return
        if self.args.n_gpu > 1:  # DataParallel splits by rows
            raise InputError(
                "One process cannot share a packed batch among GPUs. Use torchrun or CUDA_VISIBLE_DEVICES."
            )
        if not self._is_ours and decoder.leaks():
            raise InputError(
                f"{type(self.model).__name__} lets the documents of a packed row see each other. "
                "Convert it with from_checkpoint if its family is supported, or use a collator that pads."
            )

    def _set_up_loss(self) -> None:
        args = self.args
        self._chunk_size = getattr(args, "chunk_size", None)
        self._carried = CarriedState() if getattr(args, "carry_state", False) else None
        size = getattr(args, "sequence_parallel_size", 1)
        self.sequence_group = dist.new_subgroups(size)[0] if size > 1 else None

        self._noise_alpha = args.neftune_noise_alpha if self._is_ours and self._loss is None else None
        if self._noise_alpha:
            self.neftune_noise_alpha = None  # Trainer's own noise would shrink with the length of the whole row
        self._smooths = self._is_ours and self.label_smoother is not None and self.compute_loss_func is None
        if self._smooths:  # `compute_loss` shifts the labels, within each document
            self.compute_loss_func = partial(self.label_smoother, shift_labels=False)
        if self._loss is not None:
            self.model_accepts_loss_kwargs = False  # Trainer then averages over the batches of a step
            args.remove_unused_columns = False
            args._n_gpu = min(args.n_gpu, 1)  # DataParallel cannot split such a batch

    def _add_callbacks(self) -> None:
        if self.args.save_strategy == "steps" and (minutes := getattr(self.args, "save_minutes", 0)):
            self.add_callback(TimedCheckpoints(minutes))
        self.add_callback(guards.FiniteWeights())  # after all that may ask for a checkpoint
        if self._has_card and not any(isinstance(given, History) for given in self.callback_handler.callbacks):
            self.add_callback(History())
        if not draws_bars() and self.pop_callback(ProgressCallback):
            self.add_callback(ProgressLines())

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        if self.args.fsdp_plugin_args:
            enable_cpu_fsdp(self.accelerator, self.args.fsdp_plugin_args)
            self.is_fsdp_enabled: bool = True

    def call_model_init(self, *args: object, **kwargs: object) -> nn.Module:
        model = super().call_model_init(*args, **kwargs)
        guards.cast_for_training(model, self.args)
        return model

    def get_decay_parameter_names(self, model: nn.Module) -> list[str]:
        spared = guards.undecayed_names(model)
        return [name for name in super().get_decay_parameter_names(model) if name not in spared]

    def create_optimizer(self, *args: object, **kwargs: object) -> torch.optim.Optimizer:
        optimizer = super().create_optimizer(*args, **kwargs)
        if ranks.is_sharded(self.model):
            self._shards = [list(group["params"]) for group in optimizer.param_groups]
        return optimizer

    def create_scheduler(self, *args: object, **kwargs: object) -> torch.optim.lr_scheduler.LRScheduler:
        """Give the optimiser its shards back, and create the schedule.

        accelerate has just matched the shards by their addresses, which mixes up all that are empty.
        """
        for index, parameters in enumerate(self._shards):
            self.optimizer.param_groups[index]["params"] = parameters
        return super().create_scheduler(*args, **kwargs)

    # Training

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: object, **kwargs: object) -> TrainOutput:
        """Train. With `True`, resume from the last whole checkpoint, or start afresh if there is none."""
        if resume_from_checkpoint is True:
            with self.args.main_process_first(local=self.args.save_on_each_node):
                resume_from_checkpoint = last_whole_checkpoint(Path(self.args.output_dir))
        checkpoint = resume_from_checkpoint or None
        self._resumed_steps = steps_taken(checkpoint) if checkpoint else 0
        if not (self.is_fsdp_enabled or self.is_deepspeed_enabled):  # these have their weights in float32 by now
            guards.cast_for_training(self.model, self.args)
        if checkpoint and self._carried is not None and (path := self._carried_state_in(checkpoint)).is_file():
            self._carried.states = torch.load(path, self.args.device, weights_only=True)
        return super().train(checkpoint, *args, **kwargs)

    def set_initial_training_values(self, args: TrainingArguments, dataloader: DataLoader) -> tuple[Any, ...]:
        """Give no epoch to a run that is over. `Trainer` would take one more step after resuming from the last."""
        epochs, *others, max_steps = super().set_initial_training_values(args, dataloader)
        return 0 if self._resumed_steps >= max_steps else epochs, *others, max_steps

    def training_step(self, model: nn.Module, inputs: Batch, num_items_in_batch: Any = None) -> Tensor:
        if num_items_in_batch is not None and not num_items_in_batch:
            say_once("A training step had no labels, so it taught nothing. Were they all masked, or cut off?")
        self._throughput.add(inputs)
        step = super().training_step
        if self.sequence_group is None:
            options = {"chunk_size": self._chunk_size, "carried_state": self._carried}
            given = {name: value for name, value in options.items() if value}
            loss = step(model, {**inputs, **given}, num_items_in_batch)
        else:
            batches = ranks.batches_of(self.sequence_group, inputs)
            loss = torch.stack([step(model, batch, num_items_in_batch) for batch in batches]).sum()
        guards.check_loss(loss, self.state)
        return loss

    def compute_loss(
        self, model: nn.Module, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if self._loss is not None:
            loss, outputs = self._given_loss(self._loss, model, inputs), None
        else:
            loss, outputs = self._own_loss(model, inputs, num_items_in_batch)
        if "sequence_group" in inputs:  # every rank of the group returns this loss, so each counts for a part
            loss = loss / inputs["sequence_group"].size()
        return (loss, outputs) if return_outputs else loss

    def _given_loss(self, loss: Loss, model: nn.Module, inputs: Batch) -> Tensor:
        with self.accelerator.autocast():
            parts = dict(as_forward_pass(self.model, partial(loss, self.model, batch_of(inputs)), model))
        total = torch.as_tensor(parts.pop("loss"))
        self._parts["train" if model.training else "eval"].add(parts)
        return total

    def _own_loss(self, model: nn.Module, inputs: Batch, num_items_in_batch: Any) -> tuple[Tensor, Any]:
        if self._smooths and "labels" in inputs:
            inputs = {**inputs, "labels": targets_of(inputs)}
        with contextlib.ExitStack() as hooks:
            if (alpha := self._noise_alpha) and model.training:
                table, lengths = self.model.get_input_embeddings(), document_lengths(inputs)
                hooks.enter_context(table.register_forward_hook(lambda _, __, x: add_neftune_noise(x, alpha, lengths)))
            return super().compute_loss(model, inputs, True, num_items_in_batch)

    def log(self, logs: dict[str, float], *args: object, **kwargs: object) -> None:
        if "loss" in logs:
            logs |= self._throughput.rate(self.accelerator)
        if "loss" in logs and self._loss is not None:
            logs |= self._parts["train"].take_means()
        self._throughput = Throughput()  # an evaluation also logs, so its time is not counted
        super().log(logs, *args, **kwargs)

    # Evaluating

    def prediction_step(
        self, model: nn.Module, inputs: Batch, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        if self._loss is not None:
            with torch.no_grad():
                return self.compute_loss(model, self._prepare_inputs(inputs)), None, None
        if not self._is_ours or inputs.get("labels") is None:
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
        if prediction_loss_only and self.compute_loss_func is None:
            inputs = {**inputs, "skip_logits": True, "chunk_size": self._chunk_size}
        tokens = (targets_of(inputs) != IGNORE).sum()
        # Trainer divides by its own count of labels, which knows nothing of boundaries.
        _, counted = self.get_batch_samples(iter([inputs]), 1, self.args.device)
        loss, logits, labels = super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
        shared_by = self.args.world_size if self.args.average_tokens_across_devices else 1
        total = loss * (tokens if counted is None else counted.flatten()[0] / shared_by)
        self._eval_sums += torch.tensor([float(total), float(tokens)], dtype=torch.float64)
        return loss, logits, labels

    def evaluation_loop(self, *args: object, metric_key_prefix: str = "eval", **kwargs: object) -> EvalLoopOutput:
        self._eval_sums.zero_()
        output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        total, tokens = self.accelerator.reduce(self._eval_sums.float().to(self.args.device), "sum").tolist()
        found = self._parts["eval"].take_means() | ({"loss": total / tokens} if tokens else {})
        output.metrics.update({f"{metric_key_prefix}_{name}": value for name, value in found.items()})
        return output

    # Saving

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the whole model. Under FSDP, only the checkpoints that `Trainer` itself writes stay sharded."""
        self._write_model(Path(output_dir or self.args.output_dir), gather=self.is_fsdp_enabled and not _internal_call)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub("Model save", revision=self.args.hub_revision)

    def _write_model(self, folder: Path, gather: bool) -> None:
        writes = self.args.should_save
        if self.is_fsdp_enabled and not gather:  # FSDP then writes its own files, beside the optimiser's
            writes = writes and self.accelerator.state.fsdp_plugin.state_dict_type.name == "FULL_STATE_DICT"
        with contextlib.ExitStack() as wrapped:
            wrapped.enter_context(publishing.without_token(self.args))
            if writes and self._has_card:
                wrapped.enter_context(publishing.saving_with_card(self.model, folder))
            if not gather:
                super().save_model(str(folder), _internal_call=True)
            elif ranks.is_sharded(self.model):
                ranks.save_gathered(self.model, folder, partial(self._save, str(folder)), writes)
            elif (weights := self.accelerator.get_state_dict(self.model)) and writes:
                self._save(str(folder), weights)

    def _save_rng_state(self, output_dir: str) -> None:
        """Also save the carried state, and wait for all ranks, since the first goes on to mark the checkpoint whole."""
        super()._save_rng_state(output_dir)
        if self._carried is not None:
            torch.save(self._carried.states, self._carried_state_in(output_dir))
        self.accelerator.wait_for_everyone()

    def _carried_state_in(self, checkpoint: str) -> Path:
        return Path(checkpoint, f"carried_state_{self.args.process_index}.pt")

    # Publishing. With a model that is not ours, these do what `Trainer` does.

    def create_model_card(self, *args: object, **kwargs: object) -> None:
        """Add `license`, `language`, `tags` and `dataset_tags` to the card, which every save writes."""
        if not self._has_card:
            return super().create_model_card(*args, **kwargs)
        metadata = publishing.card_metadata(dict(zip(("language", "license", "tags"), args)) | kwargs)
        if self.is_world_process_zero() and Path(self.args.output_dir, FACTS).is_file():
            update_card(Path(self.args.output_dir), metadata=metadata)

    def init_hf_repo(self, token: str | None = None, *args: Any, **kwargs: Any) -> None:
        if not self._has_card:
            super().init_hf_repo(token, *args, **kwargs)
        elif self.is_world_process_zero():
            self.hub_model_id = publishing.repository_for(self.args, token, *args, **kwargs).name

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        **kwargs: Any,
    ) -> CommitInfo | Future[CommitInfo] | None:
        """Upload the model, its tokenizer and its card, and nothing else of `output_dir`. This always blocks.

        `base` is the Hub id of an adapter's base model, if that was loaded from a folder.
        """
        if not self._has_card:
            return super().push_to_hub(commit_message, blocking, token, revision, **kwargs)
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        folder, private, base = Path(self.args.output_dir), kwargs.pop("private", None), kwargs.pop("base", None)
        self._write_model(folder, gather=self.is_fsdp_enabled)
        if not self.is_world_process_zero():
            return None
        self.create_model_card(**kwargs)
        repository = publishing.repository_for(self.args, token, private, revision)
        done = Future[CommitInfo]()
        done.set_result(repository.upload(folder, base, commit_message=commit_message))
        return done.result() if blocking else done

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if not self._has_card:
            super()._push_from_checkpoint(checkpoint_folder)
        elif self.is_world_process_zero() and self.args.hub_strategy != "end":
            publishing.push_checkpoint(self.args, Path(checkpoint_folder), self.state.global_step)
