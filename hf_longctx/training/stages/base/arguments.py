"""The training arguments as settings of a recipe."""

import dataclasses
import re
import typing
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field, create_model
from transformers.integrations import get_available_reporting_integrations

from hf_longctx.messages import InputError
from hf_longctx.training.engine.arguments import LongCtxTrainingArguments, refuse_for_our_models
from hf_longctx.training.settings.fields import Length, Settings

# These change how a loss is computed, so a stage heeds only those that it names.
OF_THE_LOSS = ("chunk_size", "carry_state", "sequence_parallel_size", "label_smoothing_factor", "neftune_noise_alpha")
# These say where and how a run works, and not what it learns.
OF_THE_PLACE = re.compile(
    r"seed|use_cpu|bf16|fp16|tf32|full_determinism|fsdp.*|ddp_.*|local_rank|(gradient|activation)_checkpointing"
    r"|save_(minutes|total_limit|on_each_node)|enable_jit_checkpoint|push_to_hub|hub_.*"
    r"|report_to|run_name|project|trackio_.*|log_.*|disable_tqdm"
)
_REFUSED = {
    "resume_from_checkpoint": "Use --resume, which finds the last whole checkpoint.",
    "do_predict": "Use `hf-longctx generate` or `hf-longctx eval` on the result.",
    "parallelism_config": "Use fsdp and sequence_parallel_size.",
    **dict.fromkeys(("bf16_full_eval", "fp16_full_eval"), "It would round the weights before they are saved."),
}
_BoolOrWord = Annotated[bool | str, Field(union_mode="left_to_right")]
# Where a recipe reads a value otherwise than its annotation says.
_TYPES: dict[str, Any] = {
    "chunk_size": Length | None,
    "fsdp": _BoolOrWord | None,
    "include_num_input_tokens_seen": _BoolOrWord,
    "parallelism_config": str | dict | None,
}


class _Arguments(Settings):
    """The fields of `LongCtxTrainingArguments`, apart from `output_dir`. Reading them sets up no device."""

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def build(self, **changes: Any) -> LongCtxTrainingArguments:
        try:
            return LongCtxTrainingArguments(**self.model_dump() | changes)
        except (ValueError, TypeError, ImportError) as error:
            raise InputError(str(error)) from error

    def check(self) -> None:
        """Refuse the arguments that a recipe cannot heed."""
        if refused := [name for name in _REFUSED if getattr(self, name)]:
            raise InputError(f"A recipe takes no {refused[0]}. {_REFUSED[refused[0]]}")
        args = self.build()
        refuse_for_our_models(args)
        if missing := sorted(set(args.report_to) - set(get_available_reporting_integrations())):
            raise InputError(f"report_to names {missing[0]}, which is unknown or not installed.")
        if args.push_to_hub and args.hub_strategy in ("checkpoint", "all_checkpoints"):
            raise InputError("A recipe pushes only its final model, so hub_strategy cannot ask for checkpoints.")
        if args.deepspeed_plugin and args.deepspeed_plugin.zero_stage == 3:
            raise InputError("A recipe cannot save weights that DeepSpeed's stage 3 has split. Use fsdp.")
        if args.save_strategy == "best" and not args.metric_for_best_model:
            raise InputError("save_strategy best needs a metric_for_best_model, such as loss.")


def _setting(field: dataclasses.Field, annotation: Any) -> tuple[Any, Any]:
    """Return the type and the default of the setting for a training argument."""
    default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    if choices := field.metadata.get("choices"):
        return Literal[(*choices, default)], default
    return _TYPES.get(field.name, annotation), default


def _settings() -> dict[str, Any]:
    hints = typing.get_type_hints(LongCtxTrainingArguments)
    fields = [field for field in dataclasses.fields(LongCtxTrainingArguments) if field.name != "output_dir"]
    return {field.name: _setting(field, hints[field.name]) for field in fields}


if TYPE_CHECKING:
    Arguments = _Arguments
else:
    Arguments = create_model("Arguments", __base__=_Arguments, **_settings())
