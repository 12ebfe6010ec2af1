"""Extends a model, and trains it to find things again."""

from typing import Any

from hf_longctx.models import features
from hf_longctx.models.config import BackboneConfig
from hf_longctx.models.extension import extension_fields, set_fields
from hf_longctx.training.engine.history import runs_of
from hf_longctx.training.engine.phases import Numbers
from hf_longctx.training.recall.extension import recall_extension
from hf_longctx.training.recall.train import LEARNING_RATE, STEPS, train_recall
from hf_longctx.training.stages.base.plan import Extension
from hf_longctx.training.stages.base.stage import Stage, Work
from hf_longctx.training.stages.window import texts_of


class Recall(Stage):
    """Fits queries and keys to an extension, in steps of a few hundred tokens."""

    def default_arguments(self) -> dict[str, Any]:
        return {"max_steps": STEPS, "learning_rate": LEARNING_RATE}

    def choose_extension(self, config: BackboneConfig, length: int, earlier: Stage | None) -> Extension | None:
        features.require(config, "layers", "Recall training")
        return recall_extension(config, length, self.method, self.method_params)

    def change_model(self, work: Work) -> Numbers:
        plan, args, config = work.plan, work.args, work.model.config
        set_fields(config, extension_fields(plan.original))  # `train_recall` extends the model itself
        options = {"method": self.method, "method_params": self.method_params, "seed": args.seed}
        options |= {"steps": args.max_steps, "learning_rate": args.learning_rate}
        log = train_recall(work.model, work.tokenizer, texts_of(work), plan.length, **options)
        runs_of(config)[-1]["data"] = plan.data_names
        return log[-1]
