"""Runs a stage with a `Trainer`: it loads and extends the model, trains it, measures it and saves it."""

import contextlib
import gc
import itertools
from collections.abc import Callable, Iterator

from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainingArguments, set_seed

from hf_longctx.data.encode import Encoder
from hf_longctx.evaluation.perplexity import PerplexityReport, measure_perplexity
from hf_longctx.evaluation.reports.files import add_to_card
from hf_longctx.inference.answer import stop_tokens
from hf_longctx.inference.reader import Reader
from hf_longctx.messages import InputError, logger
from hf_longctx.models.extension import extension_fields, set_extension, set_fields
from hf_longctx.models.memory.heap import release_freed_memory
from hf_longctx.training.engine import ranks
from hf_longctx.training.engine.guarded_trainer import GuardedTrainer
from hf_longctx.training.recipe.stage import Numbers, StagePlan, StageReport
from hf_longctx.training.recipe.stage_data import Rows, StageData
from hf_longctx.training.saving import measured_folder, save_trained

_SHUFFLED_ROWS, _SHUFFLED_TOKENS = 1000, 1 << 22  # the most of a stream that is held to be shuffled
_SAMPLED_ROWS = 16
_ON_THE_CARD = ("pose", "across_documents", "dpo_params", "lora_targets", "lora_also_train", "load_in_4bit")


def fine_tune(
    plan: StagePlan,
    args: TrainingArguments,
    tokenizer: PreTrainedTokenizerBase,
    data: StageData,
    make_trainer: Callable[[StageData, PreTrainedModel], GuardedTrainer],
) -> StageReport:
    set_seed(args.seed)
    model = plan.load_model(args.device, by_layer=bool(args.fsdp))
    measured: dict[str, PerplexityReport] = {}

    def measure(moment: str, model: PreTrainedModel) -> None:
        if rows := data.held_out:
            reader, longest = Reader(model, tokenizer, name=moment), max(len(row["input_ids"]) for row in rows)
            measured[moment] = measure_perplexity(
                reader, rows, length=longest, short_length=0, data=plan.held_out_names
            )
            logger.info(f"Held-out perplexity, {moment}: {measured[moment]['perplexity']:,.2f}")
            ranks.reshard(model)

    # The trainer comes first, since it shards the model. A new adapter changes no logit.
    unextended, stops = extension_fields(model.config), _chat_stops(tokenizer, data.rows)
    if plan.extension:
        set_extension(model, **plan.extension)
    trainer = make_trainer(data._replace(rows=_shuffled(data.rows, plan, args)), model)
    with _fields_set(model, unextended):
        measure("before", trainer.model)
    if plan.extension:
        measure("extended", trainer.model)
    has_held_out_pairs = bool(data.eval_rows and not data.held_out)  # those have no perplexity
    metrics, log = _train(trainer, plan, evaluate=has_held_out_pairs)

    model.config.use_cache = True  # Trainer turned the cache off
    if new := sorted(stops - set(stop_tokens(model))):  # a base model would write on past the end of its turn
        model.generation_config.eos_token_id = [*stop_tokens(model), *new]
    # Take off the autocast, so that the last measurement has the precision of the first.
    trained = trainer.model if args.fsdp else trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)
    trainer.accelerator.free_memory()
    del trainer, model
    gc.collect()  # the optimiser's states make room for saving
    release_freed_memory()

    # The model is saved before the last measurement, so that stopping that loses nothing.
    measure("after", save_trained(trained, plan, args, tokenizer))
    if args.should_save and measured:
        add_to_card(measured_folder(plan), list(measured.values()), measured["after"])
    return plan.report(metrics, log, _by_position(measured))


def _train(trainer: GuardedTrainer, plan: StagePlan, evaluate: bool) -> tuple[Numbers, list[Numbers]]:
    """Train, and return the metrics and the log."""
    recipe = plan.recipe
    trainer.data_names = tuple(plan.data_names)
    trainer.recipe_settings = {"objective": recipe.objective, "row_length": plan.row_length}
    trainer.recipe_settings |= {name: value for name in _ON_THE_CARD if (value := getattr(recipe, name))}
    metrics = trainer.train(resume_from_checkpoint=recipe.resume).metrics
    if trainer.args.enable_jit_checkpoint and (step := trainer.state.global_step) < trainer.state.max_steps:
        raise InputError(f"A signal stopped the training after step {step}. Add --resume to go on.")
    return metrics | (trainer.evaluate() if evaluate else {}), trainer.state.log_history


@contextlib.contextmanager
def _fields_set(model: PreTrainedModel, fields: dict[str, object]) -> Iterator[None]:
    present = extension_fields(model.config)
    set_fields(model.config, fields)
    yield
    set_fields(model.config, present)


def _shuffled(rows: Rows, plan: StagePlan, args: TrainingArguments) -> Rows:
    """Shuffle a stream, which `Trainer` would read in its order."""
    if not plan.recipe.streaming or args.train_sampling_strategy == "sequential" or getattr(args, "carry_state", False):
        return rows
    size = max(2, min(_SHUFFLED_ROWS, _SHUFFLED_TOKENS // plan.row_length))
    return rows.shuffle(args.seed if args.data_seed is None else args.data_seed, buffer_size=size)


def _chat_stops(tokenizer: PreTrainedTokenizerBase, rows: Rows) -> set[int]:
    """Return the tokens that end an answer in the chat template, if the first rows teach them."""
    try:
        template = Encoder(tokenizer).template
    except InputError:  # there is none, so there are no chats
        return set()
    taught = {i for row in itertools.islice(rows, _SAMPLED_ROWS) for i in row.get("labels") or row["chosen_ids"]}
    return taught & set(tokenizer.convert_tokens_to_ids(template.stop_tokens()))


def _by_position(measured: dict[str, PerplexityReport]) -> list[Numbers]:
    return [
        {"begin": spans[0]["begin"], "end": spans[0]["end"], "tokens": spans[0]["tokens"]}
        | {moment: span["perplexity"] for moment, span in zip(measured, spans)}
        for spans in zip(*(report["positions"] for report in measured.values()))
    ]
