"""Turns a decoder into a hybrid, in which only some layers keep full attention."""

from collections.abc import Iterable
from typing import Any

from transformers import TrainingArguments

from hf_longctx.data.encode import Encoder
from hf_longctx.messages import InputError
from hf_longctx.models.config import BackboneConfig
from hf_longctx.planning.cost import Cost
from hf_longctx.training.engine.phases import Phase
from hf_longctx.training.hybrid.cost import hybrid_cost
from hf_longctx.training.hybrid.design import Design
from hf_longctx.training.hybrid.train import ARGUMENTS, check_steps, hybrid_phases
from hf_longctx.training.recall.precision import is_made_for_bfloat16
from hf_longctx.training.stages.base.data import StageData
from hf_longctx.training.stages.base.plan import StagePlan
from hf_longctx.training.stages.base.practice import OnPractice, with_fixed_arguments
from hf_longctx.training.stages.base.stage import Work


class Hybrid(OnPractice, Design):
    """Trains new mixers to stand in for the attention that recall needs least."""

    converts = True

    def default_arguments(self) -> dict[str, Any]:
        return ARGUMENTS

    def check(self, plan: StagePlan) -> None:
        self.planned(plan.config)
        check_steps(plan.arguments.max_steps, plan.arguments.learning_rate)
        if plan.arguments.fsdp:
            raise InputError("A hybrid stage needs the whole model on each rank, so it does not go with fsdp.")

    def saved_config(self, config: BackboneConfig) -> BackboneConfig:
        return self.planned(config)

    def cost(self, plan: StagePlan, data: StageData, args: TrainingArguments) -> Cost:
        return hybrid_cost(plan.config, self, args)

    def phases(self, work: Work) -> Iterable[Phase]:
        args, encoder = work.args, Encoder(work.tokenizer)
        rows = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
        may_round = not work.is_trial or is_made_for_bfloat16(work.plan.original)  # random weights survive any rounding
        given = args.max_steps, args.learning_rate, rows, args.seed, work.is_trial, may_round
        _, phases = hybrid_phases(work.model, encoder, work.texts(), self, *given)
        return [with_fixed_arguments(phase) for phase in phases]
