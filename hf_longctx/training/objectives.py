"""The objectives of a stage. Each says how it reads its data and how it trains, and `OBJECTIVES` lists them."""

import itertools
import time
from collections.abc import Set
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainingArguments

from hf_longctx.checkpoints.output import save
from hf_longctx.data.collate import PackingCollator
from hf_longctx.data.pack import pack_dataset
from hf_longctx.messages import InputError, logger
from hf_longctx.models.config import BackboneConfig
from hf_longctx.models.stock.config import StockConfig, needs_our_backbone
from hf_longctx.training.edits.lora import with_lora
from hf_longctx.training.engine.arguments import LongCtxTrainingArguments
from hf_longctx.training.engine.guarded_trainer import GuardedTrainer
from hf_longctx.training.engine.trainer import LongCtxTrainer
from hf_longctx.training.fine_tune import fine_tune
from hf_longctx.training.recall.extension import recall_extension
from hf_longctx.training.recall.train import train_recall
from hf_longctx.training.recipe.fields import Recipe, Stage
from hf_longctx.training.recipe.stage import Extension, StagePlan, StageReport
from hf_longctx.training.recipe.stage_data import Rows, Shape, StageData, mix, read_parts, read_texts, texts_of
from hf_longctx.training.windowing import stage as window_stage

_CHECKED_OF_A_STREAM = 1000  # rows, of which one must have a label


@dataclass(frozen=True)
class Objective:
    """Trains on the next token, in packed rows. Other objectives override what they do differently."""

    shape: Shape  # how records become tokens and labels
    refused: ClassVar[tuple[str, ...]] = ()  # recipe keys
    long_rows: ClassVar[int] = 1  # that a step holds for each example
    keeps_original_length: ClassVar[bool] = False  # for its rows, by default
    uses_trainer: ClassVar[bool] = True
    trains: ClassVar[bool] = True  # whether the weights change

    def default_learning_rate(self, recipe: Recipe) -> float | None:
        return 2e-4 if recipe.lora_rank else None  # an adapter starts at zero, and has few weights to move

    def unused(self, stage: Stage) -> Set[str]:
        """Return those of the stage's given settings that have no effect on this objective."""
        return stage.given & {"dpo_params", "window_params"}

    def check(self, recipe: Recipe, config: BackboneConfig) -> None:
        """Refuse settings that do not suit the model, as the stage has extended it."""

    def arguments(self, stage: Stage) -> TrainingArguments:
        return LongCtxTrainingArguments(**stage.arguments)

    def extension(self, recipe: Recipe, config: BackboneConfig, length: int, prior: Recipe | None) -> Extension | None:
        """Extend if the stage needs a longer context than `config` has, or names another method than the one before."""
        asked = recipe.method, recipe.method_params
        is_new = any(asked) and (prior is None or asked != (prior.method, prior.method_params))
        if not is_new and not (config.uses_rope and length > config.context_length):
            return None
        method = recipe.method or (config.extension or {}).get("method", "yarn")
        return {"max_length": length, "method": method, **(recipe.method_params or {})}

    def data(self, plan: StagePlan, tokenizer: PreTrainedTokenizerBase) -> StageData:
        recipe, data = plan.recipe, read_texts(plan, tokenizer, self.shape, plan.length)
        pack = partial(pack_dataset, overflow=recipe.overflow, strategy=recipe.packing, cut_answers=recipe.cut_answers)
        rows = mix(plan, [pack(part, plan.row_length) for part in data.parts])
        checked = itertools.islice(rows, _CHECKED_OF_A_STREAM) if recipe.streaming else rows
        if not any(max(row["labels"]) >= 0 for row in checked):
            raise InputError(f"No answer is left in rows of {plan.row_length:,} tokens. Raise the length.")
        return data._replace(rows=rows, eval_rows=data.held_out or None)

    def trainer(
        self, plan: StagePlan, tokenizer: PreTrainedTokenizerBase, data: StageData, model: PreTrainedModel
    ) -> GuardedTrainer:
        recipe, args, pose_length = plan.recipe, self.arguments(plan), plan.length if plan.recipe.pose else None
        collator = PackingCollator(across_documents=recipe.across_documents, pose_length=pose_length, seed=args.seed)
        return LongCtxTrainer(with_lora(recipe, model), args, collator, data.rows, data.eval_rows, tokenizer)

    def run(self, plan: StagePlan, tokenizer: PreTrainedTokenizerBase, data: StageData) -> StageReport:
        return fine_tune(plan, self.arguments(plan), tokenizer, data, partial(self.trainer, plan, tokenizer))


class Dpo(Objective):
    """Trains on pairs of a chosen and a rejected answer, through TRL."""

    refused = ("pose", "across_documents")
    keeps_original_length = True

    def default_learning_rate(self, recipe: Recipe) -> float:
        return 1e-5 if recipe.lora_rank else 1e-6

    def unused(self, stage: Stage) -> Set[str]:
        packing = {"packing", "overflow", "cut_answers", "chunk_size", "carry_state"}
        return stage.given & {*packing, "label_smoothing_factor", "window_params"}

    def arguments(self, stage: Stage) -> TrainingArguments:
        from hf_longctx.training.engine.dpo_trainer import dpo_arguments

        return dpo_arguments(stage)

    def data(self, plan: StagePlan, tokenizer: PreTrainedTokenizerBase) -> StageData:
        parts, others = read_parts(plan, tokenizer, self.shape)
        rows = mix(plan, [_pairs_that_fit(part, plan.row_length) for part in parts])
        return StageData(parts, (), rows, None if others is None else _pairs_that_fit(others, plan.row_length))

    def trainer(
        self, plan: StagePlan, tokenizer: PreTrainedTokenizerBase, data: StageData, model: PreTrainedModel
    ) -> GuardedTrainer:
        from hf_longctx.training.engine.dpo_trainer import dpo_trainer

        return dpo_trainer(plan.recipe, self.arguments(plan), tokenizer, data.eval_rows, model, data.rows)


class WithoutTrainer(Objective):
    """The base of stages that one process does alone, on plain text and with no packed rows."""

    refused = ("architecture", "streaming", "row_length", "across_documents", "pose", "lora_rank")
    long_rows = 0
    uses_trainer = False
    own_settings: ClassVar[tuple[str, ...]]  # which it uses beside those that every stage does

    def unused(self, stage: Stage) -> Set[str]:
        used = {"output_dir", "seed", "use_cpu", "push_to_hub", *self.own_settings}
        arguments = {name for name in stage.arguments if not name.startswith("hub_")}
        others = {"dpo_params", "window_params", "packing", "overflow", "cut_answers"}
        return (stage.given & (arguments | others)) - used

    def data(self, plan: StagePlan, tokenizer: PreTrainedTokenizerBase) -> StageData:
        held_out = plan.length * plan.recipe.eval_documents  # of each document, since one book may fill all rows
        return read_texts(plan, tokenizer, self.shape, held_out)


class Recall(WithoutTrainer):
    """Fits queries and keys to an extension, in steps of a few hundred tokens."""

    own_settings = ("max_steps", "learning_rate")

    def extension(self, recipe: Recipe, config: BackboneConfig, length: int, prior: Recipe | None) -> Extension | None:
        if isinstance(config, StockConfig):
            raise needs_our_backbone("Recall training", config)
        return recall_extension(config, length, recipe.method, recipe.method_params)

    def run(self, plan: StagePlan, tokenizer: PreTrainedTokenizerBase, data: StageData) -> StageReport:
        recipe, args = plan.recipe, self.arguments(plan)
        if not args.should_save:
            return plan.report({}, [], [])
        model, began = plan.load_model(args.device), time.perf_counter()
        options = {"method": recipe.method, "method_params": recipe.method_params, "seed": args.seed}
        options |= {"steps": args.max_steps} if args.max_steps > 0 else {}
        options |= {"learning_rate": args.learning_rate} if "learning_rate" in plan.given else {}
        log = train_recall(model, tokenizer, texts_of(plan, data), plan.length, **options)
        assert model.config.history is not None  # the run is recorded there
        model.config.history["runs"][-1]["data"] = plan.data_names
        save(model, tokenizer, plan.folder, plan.length)
        return plan.report({"train_runtime": time.perf_counter() - began}, log, [])


class Window(WithoutTrainer):
    """Trains nothing. It keeps full attention in the layers that need it, and gives the others a window."""

    trains = False
    own_settings = ("window_params",)

    def check(self, recipe: Recipe, config: BackboneConfig) -> None:
        window_stage.check(recipe, config)

    def run(self, plan: StagePlan, tokenizer: PreTrainedTokenizerBase, data: StageData) -> StageReport:
        return window_stage.run(plan, self.arguments(plan), tokenizer, data)


OBJECTIVES = {
    "pretrain": Objective("pretrain"),
    "sft": Objective("sft"),
    "dpo": Dpo("dpo"),
    "recall": Recall("pretrain"),
    "window": Window("pretrain"),
}


def _pairs_that_fit(pairs: Rows, length: int) -> Rows:
    kept = pairs.filter(lambda p: len(p["prompt_ids"]) + max(len(p["chosen_ids"]), len(p["rejected_ids"])) <= length)
    if not hasattr(pairs, "__len__"):
        logger.warning(f"Pairs in the stream that are longer than {length:,} tokens are dropped.")
    elif not len(kept):
        raise InputError(f"No pair fits in {length:,} tokens. Raise row_length.")
    elif dropped := len(pairs) - len(kept):
        logger.warning(f"{dropped:,} of {len(pairs):,} pairs are longer than {length:,} tokens and were dropped.")
    return kept
