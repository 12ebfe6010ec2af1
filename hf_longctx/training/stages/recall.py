"""Extends a model, and trains it to find things again."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from hf_longctx.data.encode import Encoder
from hf_longctx.messages import InputError
from hf_longctx.models import features
from hf_longctx.models.config import BackboneConfig
from hf_longctx.models.extension import set_fields
from hf_longctx.training.engine.phases import Phase
from hf_longctx.training.recall.extension import recall_extensions
from hf_longctx.training.recall.train import ARGUMENTS, recall_phases
from hf_longctx.training.stages.base.plan import Extension, StagePlan
from hf_longctx.training.stages.base.stage import Stage, Work
from hf_longctx.training.stages.window import texts_of

_TRIAL_ROWS = 6  # one of each kind, for a dry run
# The stage writes its own rows and evaluates none, so a recipe's values of these are for its other stages.
_FIXED = {"eval_strategy": "no", "eval_on_start": False, "load_best_model_at_end": False}
_FIXED |= {"train_sampling_strategy": "random"}


class Recall(Stage):
    """Fits the attention heads' gains to an extension, in steps of a few hundred tokens."""

    def default_arguments(self) -> dict[str, Any]:
        return ARGUMENTS

    def freezes_weights(self) -> bool:
        return True

    def uses(self, name: str) -> bool:
        return name not in _FIXED and super().uses(name)

    def choose_extension(self, config: BackboneConfig, length: int, earlier: Stage | None) -> Extension | None:
        """The first that will be tried. The others differ from it only in their parameters."""
        features.require(config, "layers", "Recall training")
        return next(iter(recall_extensions(config, length, self.method, self.method_params)), None)

    def check(self, plan: StagePlan) -> None:
        if plan.arguments.max_steps < 1:
            raise InputError("Recall training writes its own rows and has no epochs, so max_steps must be at least 1.")

    def phases(self, work: Work) -> Iterable[Phase]:
        args, config = work.args, work.model.config
        set_fields(config, work.original)
        extensions = recall_extensions(config, work.plan.length, self.method, self.method_params)
        rows = args.max_steps * args.train_batch_size * args.gradient_accumulation_steps * args.world_size
        if work.is_trial:
            extensions, rows = extensions[:1], min(rows, _TRIAL_ROWS)
        for phase in recall_phases(work.model, Encoder(work.tokenizer), texts_of(work), extensions, rows, args.seed):
            yield replace(phase, arguments=_FIXED)
