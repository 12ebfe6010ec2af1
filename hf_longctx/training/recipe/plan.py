"""Plans the stages of a run from configs alone, so that bad input is refused before any weights load."""

import copy
import dataclasses

import torch
from huggingface_hub.errors import StrictDataclassError
from transformers import PreTrainedTokenizerBase, Trainer, TrainingArguments, get_scheduler

from hf_longctx.checkpoints.quantised import check_bitsandbytes, unquantised
from hf_longctx.data.reading.sources import Source, as_source
from hf_longctx.messages import InputError, check_known, logger
from hf_longctx.models import features
from hf_longctx.models.config import BackboneConfig, LongCtxConfig, LongCtxHybridConfig
from hf_longctx.models.extension import extend_context
from hf_longctx.planning.steps import skeleton
from hf_longctx.training.engine.arguments import long_row_features
from hf_longctx.training.engine.history import record_run
from hf_longctx.training.recipe.settings import Recipe, StageSettings, read_stage
from hf_longctx.training.settings.fields import RunSettings
from hf_longctx.training.stages.base.arguments import OF_THE_LOSS, OF_THE_PLACE, Arguments
from hf_longctx.training.stages.base.plan import StagePlan
from hf_longctx.training.stages.base.stage import Stage


def plan_stages(recipe: Recipe, config: BackboneConfig, adds_recall: bool = True) -> list[StagePlan]:
    """Plan each stage from the one before. If the recipe names no method, a recall stage makes each extension."""
    names_method = any(settings.stage.method or settings.stage.method_params for settings in recipe.stages)
    plans: list[StagePlan] = []
    for number, settings in enumerate(recipe.stages, 1):
        if adds_recall and not names_method and _needs_recall(recipe, number, _found_by_next(plans, config)):
            plans += _added_recall(recipe.run, settings, number, plans, config)
        plans.append(_plan(recipe.run, settings, plans, config))
    return plans


def new_config(recipe: Recipe, tokenizer: PreTrainedTokenizerBase) -> BackboneConfig:
    first, given = recipe.stages[0].stage, recipe.run.architecture or {}
    if first.freezes_weights() or first.method or first.method_params:
        raise InputError("A new architecture must first train all its weights, with no lora_rank and no method.")
    known = [field.name for field in dataclasses.fields(LongCtxHybridConfig)]
    kind = LongCtxHybridConfig if "mixers" in given else LongCtxConfig
    check_known("architecture field", given, [*known, "rope_theta"])
    if strays := [name for name in given if name in known and name not in kind.__dataclass_fields__]:
        raise InputError(f"architecture: {strays[0]} belongs to a hybrid, which also needs `mixers`.")
    fields = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    fields |= {"vocab_size": len(tokenizer)} | ({"max_position_embeddings": n} if (n := first.max_length) else {})
    try:
        return kind(**fields | given)
    except StrictDataclassError as error:
        raise InputError(f"architecture: {error.__cause__}") from error


def _found_by_next(plans: list[StagePlan], first: BackboneConfig) -> BackboneConfig:
    """Return the config of the model that the next stage loads."""
    if not plans:
        return copy.deepcopy(first)
    config = unquantised(plans[-1].stage.saved_config(plans[-1].config))  # a stage saves plain weights
    if plans[-1].stage.trains:
        record_run(config)  # a trained extension limits how it can be taken further
    return config


def _needs_recall(recipe: Recipe, number: int, config: BackboneConfig) -> bool:
    """Whether that stage would extend a trained model, and no recall stage of the recipe's own follows."""
    length = recipe.stages[number - 1].stage.max_length or 0
    is_limited = config.length_limit or (config.uses_rope and config.window_limit)
    if not is_limited or length <= config.context_length or (recipe.run.model is None and number == 1):
        return False
    return not any(settings.stage.objective == "recall" for settings in recipe.stages[number - 1 :])


def _added_recall(
    run: RunSettings, settings: StageSettings, number: int, plans: list[StagePlan], config: BackboneConfig
) -> list[StagePlan]:
    """Plan a recall stage to go before a stage, on its data. If there can be none, the stage trains its extension."""
    stage, arguments = settings.stage, settings.arguments
    values = stage.model_dump(include=set(Stage.model_fields), exclude_none=True)
    values |= {name: getattr(arguments, name) for name in {*settings.given, "bf16"} if OF_THE_PLACE.fullmatch(name)}
    values |= {"objective": "recall", "eval_documents": 0, "load_in_4bit": stage.quantises()}
    if arguments.save_strategy == "no":
        values["save_strategy"] = "no"
    try:
        recall = read_stage(values, run.output / f"stage-{number}-recall", run.model)
        if stage.streams():
            raise InputError("It would need all of the data at once.")
        if 0 < arguments.max_steps < recall.arguments.max_steps:  # a short trial of a recipe stays short
            recall = read_stage(values | {"max_steps": arguments.max_steps}, recall.folder, run.model)
        return [dataclasses.replace(_plan(run, recall, plans, config), is_added=True)]
    except InputError as error:
        if not stage.trains:
            raise InputError(f"Stage {number} would leave an extension untrained. Name its method. {error}") from error
        logger.warning(f"No recall stage can go before stage {number}, so that trains the extension itself. {error}")
        return []


def _plan(run: RunSettings, settings: StageSettings, plans: list[StagePlan], first: BackboneConfig) -> StagePlan:
    stage, earlier, original = settings.stage, plans[-1] if plans else None, _found_by_next(plans, first)
    config, length = copy.deepcopy(original), stage.max_length or original.context_length
    if extension := stage.choose_extension(config, length, earlier.stage if earlier else None):
        extend_context(config, **extension)
    changes = {name: Arguments.model_fields[name].default for name in OF_THE_LOSS if not stage.uses(name)}
    changes |= {"keep_bf16_weights": True} if stage.dtype == "bfloat16" else {}
    sources, eval_sources = _sources(stage)
    plan = StagePlan(
        run=run,
        stage=stage,
        arguments=settings.arguments.model_copy(update=changes),
        folder=settings.folder,
        start=str(earlier.folder) if earlier else run.model,  # from disk, so that resuming changes nothing
        original=original,
        config=config,
        extension=extension,
        length=length,
        sources=sources,
        eval_sources=eval_sources,
        is_converted=stage.converts or (earlier is not None and earlier.is_converted),
    )
    if plan.row_length > length:
        raise InputError(f"row_length ({plan.row_length:,}) must not exceed max_length ({length:,}).")
    stage.check(plan)
    _check_training(plan)
    return plan


def _sources(stage: Stage) -> tuple[list[Source], list[Source]]:
    """Open `data` and `eval_data`. A file of `eval_data` is not trained on, even if it lies in a folder of `data`."""
    sources = [as_source(given, stage.columns).open(stage.streams()) for given in stage.data or []]
    eval_sources = [as_source(given, stage.columns).open() for given in stage.eval_data or []]
    if len({source.weight is None for source in sources}) > 1:
        raise InputError("Give a weight to every source of data, or to none.")
    reserved = {path.resolve() for source in eval_sources for path in source.files}
    for index, source in enumerate(sources):
        files = tuple(path for path in source.files if path.resolve() not in reserved)
        if source.files and not files:
            raise InputError(f"Every file of {source} is also in eval_data, which leaves nothing to train on.")
        sources[index] = dataclasses.replace(source, files=files)
    return sources, eval_sources


def _check_training(plan: StagePlan) -> None:
    """Try the LoRA settings, the optimiser and the schedule on a model without weights."""
    args, model = plan.training_arguments(), skeleton(plan.config)
    for feature in long_row_features(args):
        features.require(plan.config, feature)
    _check_quantisation(plan, args)
    if plan.stage.dtype == "float16" and not plan.stage.freezes_weights():
        raise InputError("Weights cannot be trained in float16, where Adam's small numbers become zero. Set fp16.")
    if lora := plan.stage.lora():
        lora.peft_config(model)
    try:
        Trainer.get_optimizer_cls_and_kwargs(args, model)
        optimizer = torch.optim.SGD(model.parameters(), args.learning_rate)
        get_scheduler(args.lr_scheduler_type, optimizer, 0, 1, args.lr_scheduler_kwargs)
    except (ImportError, ValueError, TypeError) as error:
        raise InputError(f"Cannot use optim={args.optim.value} with {args.lr_scheduler_type.value}: {error}") from error


def _check_quantisation(plan: StagePlan, args: TrainingArguments) -> None:
    if getattr(plan.config, "quantization_config", None) and not plan.bits:
        raise InputError("Only weights that bitsandbytes has quantised can be trained on. Give the unquantised model.")
    if not plan.bits:
        return
    if plan.stage.lora() is None and not plan.stage.quantises():
        raise InputError(f"This model is stored in {plan.bits} bits, so only a LoRA can be trained. Give a lora_rank.")
    if args.fsdp:
        raise InputError("Quantised weights cannot be sharded. Leave out fsdp, and each rank holds all of them.")
    check_bitsandbytes()
