"""The `window` stage of a recipe."""

import time

from transformers import PreTrainedTokenizerBase, TrainingArguments

from hf_longctx.checkpoints.output import save
from hf_longctx.messages import check_known, logger
from hf_longctx.models.config import BackboneConfig
from hf_longctx.models.extension import Fields, set_extension
from hf_longctx.training.recipe.fields import Recipe
from hf_longctx.training.recipe.lengths import read_length
from hf_longctx.training.recipe.stage import StagePlan, StageReport
from hf_longctx.training.recipe.stage_data import StageData, texts_of
from hf_longctx.training.windowing.choose import plan_windows, window_layers

_PARAMETERS = ("keep", "window", "sinks", "original_rope", "length", "samples")


def check(recipe: Recipe, config: BackboneConfig) -> None:
    plan_windows(config, **_parameters(recipe))


def run(plan: StagePlan, args: TrainingArguments, tokenizer: PreTrainedTokenizerBase, data: StageData) -> StageReport:
    """The first rank does the stage alone."""
    if not args.should_save:
        return plan.report({}, [], [])
    model, began = plan.load_model(args.device), time.perf_counter()
    if plan.extension:
        set_extension(model, **plan.extension)
    found = window_layers(model, tokenizer, texts_of(plan, data), seed=args.seed, **_parameters(plan.recipe))
    logger.info(f"The layers that keep full attention are {', '.join(map(str, found['full_layers']))}.")
    save(model, tokenizer, plan.folder, plan.length)
    results = {"loss_before": found["loss_before"], "loss_after": found["loss_after"]}
    results |= {"cache_share": found["cache_share"], "train_runtime": time.perf_counter() - began}
    return plan.report(results, [], [])


def _parameters(recipe: Recipe) -> Fields:
    given = {name: value for name, value in (recipe.window_params or {}).items() if value is not None}
    check_known("window parameter", given, _PARAMETERS)
    lengths = [name for name in ("window", "length") if isinstance(given.get(name), str)]  # such as 1k
    return given | {name: read_length(given[name], recipe.model) for name in lengths}
