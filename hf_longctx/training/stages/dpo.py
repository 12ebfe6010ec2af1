"""Trains on pairs of a chosen and a rejected answer, with TRL's losses."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from datasets import Dataset
from pydantic import Field
from transformers import PreTrainedTokenizerBase, TrainingArguments

from hf_longctx.data.pack import document_lengths
from hf_longctx.data.rows import Ints
from hf_longctx.messages import InputError, logger, say_once
from hf_longctx.models import features
from hf_longctx.planning.cost import Cost
from hf_longctx.training.engine.phases import Phase
from hf_longctx.training.stages.base.data import Rows, StageData, mix, read_documents, shuffled
from hf_longctx.training.stages.base.plan import StagePlan
from hf_longctx.training.stages.base.stage import Work
from hf_longctx.training.stages.base.tuning import OnRows, add_chat_stops


class Dpo(OnRows):
    """Teaches the model to prefer the chosen answer of each pair."""

    dpo_params: dict[str, Any] | None = Field(None, description="Fields of TRL's DPOConfig, such as {beta: 0.1}.")

    shape = "dpo"
    loss_arguments = ("sequence_parallel_size", "neftune_noise_alpha")

    def default_arguments(self) -> dict[str, Any]:
        return {"learning_rate": 1e-5 if self.lora_rank else 1e-6, "logging_first_step": True}

    def check(self, plan: StagePlan) -> None:
        from hf_longctx.training.engine.pairs import trl_trainer

        params = self.dpo_params or {}
        trl_trainer(plan.config, params, plan.arguments.use_cpu)
        beforehand = params.get("precompute_ref_log_probs")
        if params.get("sync_ref_model") and (plan.arguments.fsdp or beforehand or self.lora_rank):
            raise InputError(
                "dpo_params: sync_ref_model goes with none of fsdp, lora_rank and precompute_ref_log_probs."
            )
        if beforehand and self.streaming:
            raise InputError("dpo_params: a stream has no end, so it takes no precompute_ref_log_probs.")

    def read_data(self, plan: StagePlan, tokenizer: PreTrainedTokenizerBase) -> StageData:
        data, length = read_documents(plan, tokenizer), plan.row_length
        may_drop = bool(self.row_length or self.max_length or plan.is_first_format)  # the user has set the limit
        parts = [_pairs_that_fit(part, length, may_drop) for part in data.parts]
        others = None if data.eval_documents is None else _pairs_that_fit(data.eval_documents, length, may_drop)
        reach = length if self.streaming else max(int(_lengths(part).max()) for part in parts)
        return replace(data, rows=mix(plan, parts), eval_rows=others, reach=reach)

    def cost(self, plan: StagePlan, data: StageData, args: TrainingArguments) -> Cost:
        """Count every pair as the longest. A stock class reads its prompt twice, and the reference reads it too."""
        cost, readings = super().cost(plan, data, args), 1 if features.supports(plan.config, "layers") else 2
        policy = cost.in_steps[0]._replace(tokens=data.reach or plan.row_length, rows=readings * args.train_batch_size)
        return cost._replace(in_steps=[policy, policy._replace(backward=False)])

    def phases(self, work: Work) -> Iterator[Phase]:
        from hf_longctx.training.engine.pairs import dpo_phase

        pairs = shuffled(work.data.rows, work.plan, work.args)
        yield dpo_phase(
            work.model,
            pairs,
            self.dpo_params,
            edit=self.lora(),
            eval_pairs=work.data.eval_rows,
            beforehand=self._scores_beforehand(work),
            use_cpu=work.args.use_cpu,
        )
        add_chat_stops(work, "chosen_ids")

    def _scores_beforehand(self, work: Work) -> bool:
        """Whether one pass takes the place of a second model. It would be wasted on pairs that are never reached."""
        params, args = self.dpo_params or {}, work.args
        if work.is_trial:  # each step's time then holds the reference's
            return False
        if "precompute_ref_log_probs" in params:
            return bool(params["precompute_ref_log_probs"])
        if self.lora_rank or self.streaming or params.get("sync_ref_model") or args.deepspeed:
            return False
        if args.max_steps <= 0:
            return args.num_train_epochs >= 1
        each_step = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
        return args.max_steps * each_step >= len(work.data.rows or ())


def _lengths(pairs: Dataset) -> Ints:
    """Return the tokens of each pair's prompt and of its longer answer."""
    prompts, chosen, rejected = (document_lengths(pairs, f"{part}_ids") for part in ("prompt", "chosen", "rejected"))
    return prompts + np.maximum(chosen, rejected)


def _pairs_that_fit(pairs: Rows, length: int, may_drop: bool) -> Rows:
    """Return the pairs of at most `length` tokens. A longer one is refused, unless it may be dropped."""
    if not isinstance(pairs, Dataset):
        return pairs.filter(partial(_fits_in_stream, length=length, may_drop=may_drop))
    lengths = _lengths(pairs)
    kept = np.flatnonzero(lengths <= length)
    if not len(kept):
        raise InputError(f"No pair fits in {length:,} tokens. Raise max_length, or row_length if you gave one.")
    if dropped := len(pairs) - len(kept):
        fault = f"{dropped:,} of {len(pairs):,} pairs are longer than {length:,} tokens"
        if not may_drop:
            raise _too_long(fault, int(lengths.max()), length)
        logger.warning(f"{fault} and were dropped.")
    return pairs.select(kept)


def _fits_in_stream(pair: Mapping[str, list[int]], length: int, may_drop: bool) -> bool:
    tokens = len(pair["prompt_ids"]) + max(len(pair["chosen_ids"]), len(pair["rejected_ids"]))
    if tokens <= length:
        return True
    if not may_drop:
        raise _too_long(f"A pair in the stream is longer than {length:,} tokens", tokens, length)
    say_once(f"Pairs in the stream that are longer than {length:,} tokens are dropped.")
    return False


def _too_long(fault: str, needed: int, length: int) -> InputError:
    return InputError(f"{fault}. Extend the model with max_length: {needed}, or drop them with row_length: {length}.")
