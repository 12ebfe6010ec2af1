"""DPO as a phase: TRL's losses and logs, on our way of scoring pairs. Only this file imports TRL."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Mapping
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerFast, TrainerCallback, TrainingArguments

from hf_longctx.messages import InputError, check_known, progress
from hf_longctx.models.causal_lm import LongCtxForCausalLM
from hf_longctx.models.config import LongCtxConfig
from hf_longctx.models.decoder import Decoder, evaluating
from hf_longctx.models.pairs import PairScores, score_pairs
from hf_longctx.training.edits.edit import Edit
from hf_longctx.training.engine import ranks
from hf_longctx.training.engine.losses import as_forward_pass
from hf_longctx.training.engine.phases import Phase
from hf_longctx.training.engine.trainer import Batch, LongCtxTrainer

try:
    from trl import DPOConfig, DPOTrainer, SyncRefModelCallback
    from trl.trainer.utils import disable_dropout_in_model
except ModuleNotFoundError as error:
    raise InputError('DPO needs TRL. Install the dpo extra: pip install ".[dpo]"') from error

_SCORES = ("ref_chosen_logps", "ref_rejected_logps")
_ROUTER_FIELDS = ("output_router_logits", "router_aux_loss_coef")


def dpo_phase(
    model: PreTrainedModel,
    pairs: Any,
    params: Mapping[str, Any] | None = None,
    edit: Edit | None = None,
    eval_pairs: Dataset | None = None,
    beforehand: bool = True,
    use_cpu: bool = True,
) -> Phase:
    """Train on tokenised pairs, with the model as it is now for a reference. `params` are fields of `DPOConfig`.

    With `beforehand`, the reference scores all pairs before the first step. Otherwise it is the model with its edit
    switched off, or a copy of a model that has none.
    """
    loss = PairLoss(model, trl_trainer(model.config, params or {}, use_cpu), edit, beforehand)
    return Phase(
        pairs,
        loss,
        edit,
        collate=loss.trl.data_collator,
        prepare=loss.prepare,
        eval_data=eval_pairs,
        evaluate_at_end=eval_pairs is not None,
    )


class PairLoss:
    """The loss of a batch of pairs, with TRL's metrics as its parts."""

    def __init__(self, model: PreTrainedModel, trl: DPOTrainer, edit: Edit | None, beforehand: bool) -> None:
        self.trl = trl
        self.edit = edit
        self.beforehand = beforehand
        self.reference = None if beforehand or edit else deepcopy(model).eval()

    def prepare(self, trainer: LongCtxTrainer) -> None:
        self.trl.accelerator = trainer.accelerator
        settings = self.trl.args
        if settings.disable_dropout:
            disable_dropout_in_model(trainer.model)
        if self.reference is not None and trainer.is_fsdp_enabled:
            ranks.shard(self.reference, trainer.accelerator)
        if settings.sync_ref_model:
            trainer.add_callback(_SyncedReference(self.reference, settings))
        if settings.activation_offloading:
            trainer.add_callback(_DuringPasses(self.trl.maybe_activation_offload_context))
        if self.beforehand:
            trainer.train_dataset = self._with_scores(trainer, trainer.train_dataset, trainer.args.train_batch_size)
        if self.beforehand and trainer.eval_dataset is not None:
            trainer.eval_dataset = self._with_scores(trainer, trainer.eval_dataset, trainer.args.eval_batch_size)

    def __call__(self, model: PreTrainedModel, batch: Batch) -> dict[str, Tensor | float]:
        if _SCORES[0] not in batch:
            batch = batch | dict(zip(_SCORES, self._reference_scores(model, batch)))
        loss = self.trl.compute_loss(partial(_score, model), batch)
        metrics = self.trl._metrics["train"]
        parts = {name: values[-1] for name, values in metrics.items() if name != "num_tokens"}  # that one is a total
        metrics.clear()
        return {"loss": loss, **parts}

    def _reference_scores(self, model: PreTrainedModel, batch: Batch) -> tuple[Tensor, Tensor]:
        if self.reference is not None:
            return as_forward_pass(self.reference, partial(self._scores, self.reference, batch))
        assert self.edit is not None
        with self.edit.disabled(model):
            return self._scores(model, batch)

    def _scores(self, model: PreTrainedModel, batch: Batch) -> tuple[Tensor, Tensor]:
        return self.trl.compute_ref_log_probs(partial(_score, model, with_statistics=False), batch)

    def _with_scores(self, trainer: LongCtxTrainer, pairs: Dataset, batch_size: int) -> Dataset:
        """Add the reference's scores. TRL's own pass hands them on in a file, which not every rank may see."""
        model, accelerator, group = trainer.model, trainer.accelerator, trainer.sequence_group

        def score(batch: Batch) -> tuple[Tensor, Tensor]:
            on_device = {name: t.to(accelerator.device) if isinstance(t, Tensor) else t for name, t in batch.items()}
            return as_forward_pass(model, partial(self._scores, model, on_device))

        size = self.trl.args.precompute_ref_batch_size or batch_size
        loader = accelerator.prepare_data_loader(DataLoader(pairs, size, collate_fn=self.trl.data_collator))
        scores = []
        with evaluating(model):
            for batch in progress(loader, "Scoring the reference", disable=trainer.args.disable_tqdm):
                if group is None:
                    own = score(batch)
                else:  # the ranks of a group read each of their batches together
                    together = [score(shared) for shared in ranks.batches_of(group, batch)]
                    own = together[group.rank()]
                scores.append(accelerator.gather_for_metrics(own))
        for name, parts in zip(_SCORES, zip(*scores)):
            pairs = pairs.add_column(name, torch.cat(parts).tolist())
        return pairs


def _score(model: PreTrainedModel, fused_lm_head: bool, **batch: Any) -> PairScores:
    """Answer the call that TRL makes of its model."""
    return score_pairs(Decoder(model).unwrapped, **batch)


def trl_trainer(config: PreTrainedConfig, params: Mapping[str, Any], use_cpu: bool) -> DPOTrainer:
    """Set up TRL's trainer on a dummy model and a dummy pair, and refuse any of the `params` that it refuses.

    It never trains. It serves to collate pairs, and to turn their scores into a loss and metrics.
    """
    own = {f.name for f in dataclasses.fields(DPOConfig)} - {f.name for f in dataclasses.fields(TrainingArguments)}
    check_known("key of dpo_params", params, sorted(own - {"max_length"}))
    sizes = dict.fromkeys(("vocab_size", "hidden_size", "intermediate_size"), 2)
    dummy = LongCtxForCausalLM(LongCtxConfig(**sizes, num_hidden_layers=1, num_attention_heads=1))
    dummy.config.update({name: getattr(config, name) for name in _ROUTER_FIELDS if hasattr(config, name)})
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE({"a": 0}, [])), eos_token="a")
    pair = Dataset.from_list([{"prompt": "a", "chosen": "a", "rejected": "a"}]).to_iterable_dataset()
    # Pairs that are too long are dropped beforehand, where TRL would cut their answers. Padding is masked.
    fixed: dict[str, Any] = {"max_length": None, "pad_token": None, "precompute_ref_log_probs": False, "max_steps": 1}
    fixed |= {"use_cpu": use_cpu, "bf16": False, "report_to": "none"}
    try:
        with tempfile.TemporaryDirectory() as scratch:
            args = DPOConfig(scratch, **{**params, **fixed})
            trainer = DPOTrainer(dummy, deepcopy(dummy), args, train_dataset=pair, processing_class=tokenizer)
        trainer.precompute_ref_logps = True  # every batch brings the reference's scores
        trainer.model.train()
        _try_loss(trainer)
    except (ValueError, TypeError, NotImplementedError) as error:
        raise InputError(f"dpo_params: {error}") from error
    return trainer


def _try_loss(trainer: DPOTrainer) -> None:
    """Compute one loss, since TRL checks the names of its losses only then."""
    zeros = torch.zeros(2, 1, device=trainer.args.device)  # (answers, predicted tokens)
    tokens = torch.ones(2, 2, dtype=torch.long, device=zeros.device)
    batch = dict.fromkeys(("input_ids", "attention_mask", "completion_mask"), tokens) | dict.fromkeys(_SCORES, zeros[0])
    scores = PairScores(zeros, zeros, zeros, zeros.bool(), zeros, zeros.sum())
    trainer.compute_loss(lambda **_: scores, batch)
    trainer._metrics["train"].clear()


class _SyncedReference(SyncRefModelCallback):
    """TRL's callback, which reads its settings from TRL's arguments and not from the trainer's."""

    def __init__(self, reference: PreTrainedModel, settings: DPOConfig) -> None:
        super().__init__(reference, accelerator=None)
        self.settings = settings

    def on_step_end(self, args: TrainingArguments, *others: object, **kwargs: object) -> None:
        super().on_step_end(self.settings, *others, **kwargs)


class _DuringPasses(TrainerCallback):
    """Holds a context over the forward and backward passes of each step."""

    def __init__(self, context: contextlib.AbstractContextManager) -> None:
        self.context = context
        self.held = contextlib.ExitStack()

    def on_step_begin(self, *args: object, **kwargs: object) -> None:
        self.held.enter_context(self.context)

    def on_pre_optimizer_step(self, *args: object, **kwargs: object) -> None:
        self.held.close()
