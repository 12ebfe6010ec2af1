"""Extends a model, and trains it to find things again."""

from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import Field
from transformers import TrainingArguments

from hf_longctx.checkpoints.quantised import stored_bits
from hf_longctx.data.encode import Encoder
from hf_longctx.messages import InputError
from hf_longctx.models.config import BackboneConfig
from hf_longctx.models.extension import Extension, set_fields
from hf_longctx.planning.cost import Cost
from hf_longctx.training.engine.phases import Phase
from hf_longctx.training.recall.cost import recall_cost
from hf_longctx.training.recall.extension import recall_extensions
from hf_longctx.training.recall.precision import is_made_for_bfloat16
from hf_longctx.training.recall.train import ARGUMENTS, recall_phases
from hf_longctx.training.settings.fields import BINDING
from hf_longctx.training.stages.base.data import StageData
from hf_longctx.training.stages.base.plan import StagePlan
from hf_longctx.training.stages.base.practice import OnPractice, with_fixed_arguments
from hf_longctx.training.stages.base.stage import Stage, Work

_TRIAL_ROWS = 6  # one of each kind, for a dry run


class Recall(OnPractice):
    """Fits the attention heads' gains to a length, in steps of a few hundred tokens."""

    load_in_4bit: Annotated[bool, BINDING] = Field(
        False, description="Train on weights in 4 bits, and merge what is learnt into the plain ones."
    )

    improves_reach = True
    reads_by_layer = True

    def quantises(self) -> bool:
        return self.load_in_4bit

    def default_arguments(self) -> dict[str, Any]:
        return ARGUMENTS

    def choose_extension(self, config: BackboneConfig, length: int, earlier: Stage | None) -> Extension | None:
        """The first of those that will be tried."""
        return next(iter(recall_extensions(config, length, self.method, self.method_params)), None)

    def check(self, plan: StagePlan) -> None:
        if plan.arguments.max_steps < 1:
            raise InputError("Recall training writes its own rows and has no epochs, so max_steps must be at least 1.")
        if bits := stored_bits(plan.config):
            raise InputError(f"Recall training cannot change weights that are stored in {bits} bits. Give plain ones.")

    def cost(self, plan: StagePlan, data: StageData, args: TrainingArguments) -> Cost:
        extensions = recall_extensions(plan.original, plan.length, self.method, self.method_params)
        steps, batch, on_cpu = args.max_steps, args.train_batch_size, args.device.type == "cpu"
        rows = steps * batch * args.gradient_accumulation_steps
        return recall_cost(plan.original, len(extensions), steps, on_cpu, rows, args.world_size, batch)

    def phases(self, work: Work) -> Iterable[Phase]:
        args, config, length = work.args, work.model.config, work.plan.length
        set_fields(config, work.original)
        extensions = recall_extensions(config, length, self.method, self.method_params)
        rows = args.max_steps * args.train_batch_size * args.gradient_accumulation_steps * args.world_size
        if work.is_trial:
            extensions, rows = extensions[:1], min(rows, _TRIAL_ROWS)
        encoder = Encoder(work.tokenizer)
        may_round = not work.is_trial or is_made_for_bfloat16(work.plan.original)  # random weights survive any rounding
        for phase in recall_phases(work.model, encoder, work.texts(), extensions, length, rows, args.seed, may_round):
            yield with_fixed_arguments(phase)
