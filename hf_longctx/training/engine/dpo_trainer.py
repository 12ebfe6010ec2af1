"""Runs TRL's `DPOTrainer`, with its losses and its logs, on our way of scoring pairs. Only this file imports TRL."""

import dataclasses
from copy import deepcopy
from types import MethodType
from typing import Any

import torch
import torch.distributed as dist
from datasets import Dataset
from torch import Tensor, nn
from torch.utils.data import DataLoader
from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase, TrainingArguments

from hf_longctx.checkpoints.quantised import stored_bits
from hf_longctx.compat import CHECKPOINTING
from hf_longctx.inference.losses import evaluating
from hf_longctx.messages import InputError, check_known
from hf_longctx.models.causal_lm import CausalLM, LongCtxForCausalLM
from hf_longctx.models.config import LongCtxConfig
from hf_longctx.models.pairs import score_pairs
from hf_longctx.training.edits.lora import lora_config
from hf_longctx.training.engine import ranks
from hf_longctx.training.engine.arguments import LONG_ROW_OPTIONS, LongCtxTrainingArguments
from hf_longctx.training.engine.sharded_trainer import ShardedTrainer
from hf_longctx.training.recipe.fields import Recipe, Stage
from hf_longctx.training.recipe.stage_data import Rows

try:
    from trl import DPOConfig, DPOTrainer
except ModuleNotFoundError as error:
    raise InputError('DPO needs TRL. Install the dpo extra: pip install ".[dpo]"') from error

Batch = dict[str, Any]
_SCORES = ("ref_chosen_logps", "ref_rejected_logps")


class PairTrainer(ShardedTrainer, DPOTrainer):
    """Trains on pairs that are tokenised already. The reference is the model as it is given.

    With `beforehand`, the reference scores all pairs before the first step. Otherwise it is the model with its adapter
    switched off, or a copy of a model that has none.
    """

    def __init__(self, model: CausalLM, args: DPOConfig, beforehand: bool, **options: Any) -> None:
        reference = None if beforehand or options.get("peft_config") else deepcopy(model)
        is_for_trl = reference is not None and not args.fsdp
        args.precompute_ref_log_probs = False  # TRL would take that pass before the model is sharded
        super().__init__(model, reference if is_for_trl else _stand_in(), args, **options)
        self.ref_model: Any = self.ref_model if is_for_trl else reference and reference.eval()
        for scorer in filter(None, (model, reference)):
            scorer.forward = MethodType(_forward, scorer)  # in place of the one that TRL has put there
        for parameter in self.model.parameters() if stored_bits(model.config) and args.bf16 else ():
            if parameter.requires_grad:  # TRL has cast these to bfloat16, which would round small updates away
                parameter.data = parameter.data.float()
        for sharded in filter(None, (self.model, reference)) if self.is_fsdp_enabled else ():
            ranks.shard(sharded, self.accelerator)

        size = getattr(args, "sequence_parallel_size", 1)
        self._sequence_group = dist.new_subgroups(size)[0] if size > 1 else None
        self._tp_size = size  # TRL counts each token once for that many ranks
        self.precompute_ref_logps = True  # `compute_loss` adds the scores to a batch that lacks them
        if beforehand:
            self.train_dataset: Rows = self._with_scores(self.train_dataset, args.train_batch_size)
            self.eval_dataset: Rows = self.eval_dataset and self._with_scores(self.eval_dataset, args.eval_batch_size)

    def _prepare_dataset(self, dataset: Rows, *args: object, **kwargs: object) -> Rows:
        return dataset

    def _with_scores(self, pairs: Dataset, batch_size: int) -> Dataset:
        """Add the reference's scores. TRL's own pass hands them on in a file, which not every rank may see."""
        loader = DataLoader(pairs, self.args.precompute_ref_batch_size or batch_size, collate_fn=self.data_collator)
        batches = tqdm(
            self.accelerator.prepare_data_loader(loader), "Scoring the reference", disable=self.args.disable_tqdm
        )
        with evaluating(self.model):
            scores = [self.accelerator.gather_for_metrics(self.compute_ref_log_probs(self.model, b)) for b in batches]
        ranks.reshard(self.model)
        for name, parts in zip(_SCORES, zip(*scores)):
            pairs = pairs.add_column(name, torch.cat(parts).tolist())
        return pairs

    def compute_ref_log_probs(self, model: nn.Module, inputs: Batch) -> tuple[Tensor, Tensor]:
        if (group := self._sequence_group) is not None and "sequence_group" not in inputs:
            batches = [self._prepare_inputs(batch) for batch in ranks.batches_of(group, inputs)]
            return [self.compute_ref_log_probs(model, b | {"sequence_group": group}) for b in batches][group.rank()]
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]

        def score(**given: object) -> object:
            for parameter in trained:  # peft freezes an adapter that it switches off, and FSDP would remember that
                parameter.requires_grad_()
            return model(**given, with_statistics=False)

        return super().compute_ref_log_probs(score, inputs)

    def training_step(self, model: nn.Module, inputs: Batch, *args: object, **kwargs: object) -> Tensor:
        step = super().training_step
        if (group := self._sequence_group) is None:
            return step(model, inputs, *args, **kwargs)
        batches = [batch | {"sequence_group": group} for batch in ranks.batches_of(group, inputs)]
        return torch.stack([step(model, batch, *args, **kwargs) for batch in batches]).sum()

    def compute_loss(self, model: nn.Module, inputs: Batch, *args: object, **kwargs: object) -> Any:
        if _SCORES[0] not in inputs:
            scores = self.compute_ref_log_probs(self.ref_model or self.model, inputs)
            inputs = inputs | dict(zip(_SCORES, scores))
        loss = super().compute_loss(model, inputs, *args, **kwargs)
        # Every rank of a group returns each batch's loss, so each counts for a part.
        return loss / inputs["sequence_group"].size() if "sequence_group" in inputs else loss


def _forward(model: CausalLM, *args: Any, fused_lm_head: bool = False, **kwargs: Any) -> object:
    """TRL asks for the scores of tokens with `fused_lm_head`."""
    return score_pairs(model, *args, **kwargs) if fused_lm_head else type(model).forward(model, *args, **kwargs)


def _stand_in() -> CausalLM:
    """A reference for TRL to set up, of no size. Without one, it would load the checkpoint that the model began as."""
    sizes = dict.fromkeys(("vocab_size", "hidden_size", "intermediate_size"), 2)
    return LongCtxForCausalLM(LongCtxConfig(**sizes, num_hidden_layers=1, num_attention_heads=1))


def dpo_arguments(stage: Stage) -> DPOConfig:
    own = {f.name for f in dataclasses.fields(DPOConfig)} - stage.arguments.keys() - {"max_length"}
    check_known("key of dpo_params", stage.recipe.dpo_params or {}, sorted(own))
    usual = LongCtxTrainingArguments(**stage.arguments)
    shared = {name: value for name, value in stage.arguments.items() if name not in LONG_ROW_OPTIONS}
    settled = ("bf16", CHECKPOINTING, f"{CHECKPOINTING}_kwargs", "dataloader_pin_memory")
    shared |= {"gradient_checkpointing": None, "logging_first_step": True} | {n: getattr(usual, n) for n in settled}
    try:  # pairs that are too long are dropped beforehand; TRL would cut their answers
        args = DPOConfig(**shared, **stage.recipe.dpo_params or {}, max_length=None)
    except (ValueError, TypeError) as error:
        raise InputError(f"dpo_params: {error}") from error
    if args.sync_ref_model and (args.fsdp or args.precompute_ref_log_probs or stage.recipe.lora_rank):
        raise InputError("dpo_params: sync_ref_model goes with none of fsdp, lora_rank and precompute_ref_log_probs.")
    if args.precompute_ref_log_probs and stage.recipe.streaming:
        raise InputError("dpo_params: a stream has no end, so it takes no precompute_ref_log_probs.")
    args.fsdp_plugin_args, args.sequence_parallel_size = usual.fsdp_plugin_args, usual.sequence_parallel_size
    return args


def _scores_beforehand(recipe: Recipe, args: TrainingArguments, pairs: Rows) -> bool:
    """Whether one pass takes the place of a second model. It would be wasted on pairs that the run does not reach."""
    if "precompute_ref_log_probs" in (recipe.dpo_params or {}):
        return args.precompute_ref_log_probs
    if recipe.lora_rank or recipe.streaming or args.sync_ref_model or args.deepspeed:
        return False
    each_step = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
    return args.max_steps * each_step >= len(pairs) if args.max_steps > 0 else args.num_train_epochs >= 1


def dpo_trainer(
    recipe: Recipe, args: DPOConfig, tokenizer: PreTrainedTokenizerBase, held_out: Rows, model: CausalLM, pairs: Rows
) -> PairTrainer:
    options = recipe.lora_rank, recipe.lora_alpha, recipe.lora_targets, recipe.lora_also_train
    lora = lora_config(model, *options) if recipe.lora_rank else None
    data = {"train_dataset": pairs, "eval_dataset": held_out, "processing_class": tokenizer}
    return PairTrainer(model, args, _scores_beforehand(recipe, args, pairs), **data, peft_config=lora)
