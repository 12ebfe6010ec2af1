"""Plans the stages of a run from configs alone, so that bad input is refused before any weights load."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from huggingface_hub.errors import StrictDataclassError
from transformers import PreTrainedModel, PreTrainedTokenizerBase, Trainer, TrainingArguments, get_scheduler

from hf_longctx.checkpoints.quantised import check_bitsandbytes, unquantised
from hf_longctx.compat import CHECKPOINTING
from hf_longctx.data.reading.sources import Source, as_source
from hf_longctx.messages import InputError, check_known, logger, say_once
from hf_longctx.models.config import BackboneConfig, LongCtxConfig, LongCtxHybridConfig
from hf_longctx.models.extension import extend_context, make_plan
from hf_longctx.planning.memory import Setup, training_bytes
from hf_longctx.planning.steps import skeleton
from hf_longctx.training.edits.lora import lora_config
from hf_longctx.training.engine.arguments import refuse_for_stock_class
from hf_longctx.training.engine.publishing_trainer import record_run
from hf_longctx.training.objectives import OBJECTIVES
from hf_longctx.training.recipe.fields import Recipe, Stage
from hf_longctx.training.recipe.stage import StagePlan


def plan_stages(stages: list[Stage], config: BackboneConfig, output: Path) -> list[StagePlan]:
    """Plan each stage from the one before. The last is saved in `output`, and the others in folders inside it."""
    plans: list[StagePlan] = []
    for number, stage in enumerate(stages, 1):
        folder = output if number == len(stages) else output / f"stage-{number}"
        arguments = stage.arguments | {"output_dir": str(folder), "push_to_hub": False}  # only the result is pushed
        plans.append(_plan(dataclasses.replace(stage, arguments=arguments), config, plans[-1] if plans else None))
        _check_training(plans[-1])
        if unused := sorted(OBJECTIVES[stage.recipe.objective].unused(stage)):
            say_once(f"Stage {number} ({stage.recipe.objective}) does not use these settings: {', '.join(unused)}.")
        config = unquantised(plans[-1].config)  # a stage saves plain weights
        if OBJECTIVES[stage.recipe.objective].trains:
            record_run(config)  # the next stage finds this extension trained, which limits how it can be taken further
    return plans


def new_config(recipe: Recipe, tokenizer: PreTrainedTokenizerBase) -> BackboneConfig:
    if recipe.lora_rank or recipe.method or recipe.method_params:
        raise InputError("lora_rank and method adapt a trained model. A new architecture takes neither.")
    given = recipe.architecture or {}
    known = [field.name for field in dataclasses.fields(LongCtxHybridConfig)]
    kind = LongCtxHybridConfig if "mixers" in given else LongCtxConfig
    check_known("architecture field", given, [*known, "rms_norm_eps", "rope_theta"])
    if strays := [name for name in given if name in known and name not in kind.__dataclass_fields__]:
        raise InputError(f"architecture: {strays[0]} belongs to a hybrid, which also needs `mixers`.")
    fields = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    fields |= {"vocab_size": len(tokenizer)} | ({"max_position_embeddings": n} if (n := recipe.max_length) else {})
    try:
        return kind(**fields | given)
    except StrictDataclassError as error:
        raise InputError(f"architecture: {error.__cause__}") from error


def _plan(stage: Stage, config: BackboneConfig, earlier: StagePlan | None) -> StagePlan:
    recipe, objective = stage.recipe, OBJECTIVES[stage.recipe.objective]
    length, original = recipe.max_length or config.context_length, earlier.original_length if earlier else None
    if extension := objective.extension(recipe, config, length, earlier.recipe if earlier else None):
        extend_context(config, **extension)
    objective.check(recipe, config)
    if config.extension and not original:
        original = make_plan(config, config.context_length).length
    usual = min(length, original) if original and objective.keeps_original_length else length
    row_length = recipe.row_length or usual
    if row_length > length:
        raise InputError(f"row_length ({row_length:,}) must not exceed max_length ({length:,}).")
    if recipe.pose and not (config.uses_rope and row_length < length):
        raise InputError("pose needs a model with RoPE, and a row_length below max_length.")
    if recipe.pose and config.self_extend:
        raise InputError("pose does not go with self_extend, which groups positions only in rows that are long.")
    start = str(earlier.folder) if earlier else recipe.model  # from disk, so that resuming changes nothing
    return StagePlan(
        recipe, stage.arguments, stage.given, start, config, extension, length, original, row_length, *_sources(recipe)
    )


def _sources(recipe: Recipe) -> tuple[list[Source], list[Source]]:
    """Open `data` and `eval_data`. A file of `eval_data` is not trained on, even if it lies in a folder of `data`."""
    sources = [as_source(given, recipe.columns).open(recipe.streaming) for given in recipe.data or []]
    eval_sources = [as_source(given, recipe.columns).open() for given in recipe.eval_data or []]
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
    """Try the LoRA settings, the optimiser and the schedule on a model without weights, and check the memory."""
    recipe, objective = plan.recipe, OBJECTIVES[plan.recipe.objective]
    args = objective.arguments(plan)
    refuse_for_stock_class(args, plan.config)
    _check_quantisation(plan, args)
    model: PreTrainedModel = skeleton(plan.config)
    if recipe.lora_rank:
        lora_config(model, recipe.lora_rank, recipe.lora_alpha, recipe.lora_targets, recipe.lora_also_train)
    try:
        Trainer.get_optimizer_cls_and_kwargs(args, model)
        optimizer = torch.optim.SGD(model.parameters(), args.learning_rate)
        get_scheduler(args.lr_scheduler_type, optimizer, 0, 1, args.lr_scheduler_kwargs)
    except (ImportError, ValueError, TypeError) as error:
        raise InputError(f"Cannot use optim={args.optim.value} with {args.lr_scheduler_type.value}: {error}") from error
    if (memory := step_memory(plan, args)) and memory.needed > memory.present:
        logger.warning(
            f"This run will not fit: a step of {memory.tokens:,} tokens needs about {memory.needed / 1e9:,.0f} GB, and "
            f"the device has {memory.present / 1e9:,.0f} GB. `hf-longctx plan` with --memory shows what would."
        )


def _check_quantisation(plan: StagePlan, args: TrainingArguments) -> None:
    if getattr(plan.config, "quantization_config", None) and not plan.bits:
        raise InputError("Only weights that bitsandbytes has quantised can be trained on. Give the unquantised model.")
    if not plan.bits:
        return
    if not plan.recipe.lora_rank:
        raise InputError(f"This model is stored in {plan.bits} bits, so only a LoRA can be trained. Give a lora_rank.")
    if args.fsdp:
        raise InputError("Quantised weights cannot be sharded. Leave out fsdp, and each rank holds all of them.")
    check_bitsandbytes()


class StepMemory(NamedTuple):
    tokens: int  # that a device holds at a time
    needed: int  # bytes, as is the next
    present: int


def step_memory(plan: StagePlan, args: TrainingArguments) -> StepMemory | None:
    """Predict a step's memory, if the planner knows this kind of device and the objective trains on long rows."""
    tokens = plan.row_length * args.per_device_train_batch_size * OBJECTIVES[plan.recipe.objective].long_rows
    if args.device.type not in ("cpu", "cuda") or not tokens:
        return None
    on_cpu, dtype = args.device.type == "cpu", plan.weight_dtype(args.device)
    weights = ((plan.config.dtype or torch.float32) if dtype == "auto" else getattr(torch, dtype)).itemsize
    setup = Setup(
        itemsize=2 if args.mixed_precision in ("bf16", "fp16") else weights,
        weight_itemsize=weights,
        lora_rank=plan.recipe.lora_rank,
        checkpointing=bool(getattr(args, CHECKPOINTING)),
        offload=getattr(args, "offload_checkpoints", False),
        chunk_size=getattr(args, "chunk_size", None),
        shards=args.world_size if args.fsdp else 1,
        sequence_parallel_size=getattr(args, "sequence_parallel_size", 1),
        on_cpu=on_cpu,
        bits=plan.bits,
    )
    needed = sum(training_bytes(skeleton(plan.config), tokens, 0, setup).values())
    present = psutil.virtual_memory().total if on_cpu else torch.cuda.get_device_properties(args.device).total_memory
    return StepMemory(tokens, needed, present)
