"""The interface of a kind of stage."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from pydantic import Field, model_validator
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainingArguments

from hf_longctx.data.corpus import Objective as Shape
from hf_longctx.messages import InputError
from hf_longctx.models.config import BackboneConfig
from hf_longctx.models.extension import Extension, Fields, untrained_method
from hf_longctx.models.extension.methods import methods_with
from hf_longctx.planning.cost import Cost
from hf_longctx.training.edits.lora import Lora
from hf_longctx.training.engine.phases import Numbers, Phase
from hf_longctx.training.recall.text import Texts
from hf_longctx.training.settings.fields import Dtype, Length, Settings, SourceSetting
from hf_longctx.training.stages.base.arguments import OF_THE_LOSS, OF_THE_PLACE, Arguments
from hf_longctx.training.stages.base.data import StageData, read_texts
from hf_longctx.training.stages.base.plan import StagePlan


@dataclass(frozen=True)
class Work:
    """What a stage works on."""

    plan: StagePlan
    model: PreTrainedModel  # extended as the plan says, and changed in place
    tokenizer: PreTrainedTokenizerBase
    data: StageData
    args: TrainingArguments
    original: Fields  # the config's fields of extension, as they were loaded
    is_trial: bool = False  # a dry run's: the weights are random, and each phase takes a few steps

    def texts(self) -> Texts:
        """Return the stage's documents, for drawing stretches of text by the sources' weights."""
        parts = [part.with_format("numpy") for part in self.data.parts]  # so that no draw makes a list of a whole book
        return Texts(parts, [source.weight for source in self.plan.sources if source.weight] or None)


class Stage(Settings):
    """A kind of stage. Its fields are its settings, and a subclass adds its own and overrides `phases`."""

    objective: str = Field("sft", description="The kind of stage.")
    dtype: Dtype = Field("auto", description="The weights' type. Default: float32, or if frozen on a GPU as stored.")
    max_length: Length | None = Field(
        None, ge=2, description="The context length to reach, such as 16k or 4x. Default: the model's."
    )
    method: str | None = Field(None, description="How to extend. Default: by a recall stage, which then comes first.")
    method_params: dict[str, Any] | None = Field(None, description="Its parameters, such as {rope_theta: 500000}.")
    data: list[SourceSetting] | None = Field(
        None, description="Files, folders, Hub names, builtin:python, or {path: ..., weight: ...}."
    )
    columns: dict[str, str] | None = Field(None, description="Other names for a record's fields, such as {text: body}.")
    skip_bad_rows: bool = Field(False, description="Count and leave out faulty records or parts of them, and go on.")
    eval_data: list[SourceSetting] | None = Field(
        None, description="Held-out text. Default: the ends of the longest documents."
    )
    eval_documents: int = Field(4, ge=0, description="How many documents to measure on; 0 for none, and no verdict.")

    shape: ClassVar[Shape] = "pretrain"  # how records become tokens and labels
    trains: ClassVar[bool] = True  # whether any weight changes
    loss_arguments: ClassVar[tuple[str, ...]] = ()  # those of `OF_THE_LOSS` that its loss heeds
    measures_perplexity: ClassVar[bool] = False  # of the held-out text, before and after
    improves_reach: ClassVar[bool] = False  # also within the stated length, so that it needs a verdict there too
    converts: ClassVar[bool] = False  # to a hybrid, which a verdict then compares with the user's model
    reads_by_layer: ClassVar[bool] = False  # under fsdp, so that `phases` gets a model whose layers are unread

    # What a stage does

    def read_data(self, plan: StagePlan, tokenizer: PreTrainedTokenizerBase) -> StageData:
        """Read the data, before any stage loads weights. By default these are documents, with some text held out."""
        return read_texts(plan, tokenizer)

    def change_model(self, work: Work) -> Numbers:
        """Change the model in a way that takes no steps, before any phase. Return figures for the report."""
        return {}

    def phases(self, work: Work) -> Iterable[Phase]:
        """Yield the phases. Each is trained before the next is asked for, also when a stopped run goes on."""
        return ()

    # What is asked before any weights load

    def default_arguments(self) -> dict[str, Any]:
        """Return the training arguments that have other defaults in this stage."""
        return {}

    def choose_extension(self, config: BackboneConfig, length: int, earlier: "Stage | None") -> Extension | None:
        """Extend if the stage needs a longer context than `config` has, or names another method than the one before."""
        asked = self.method, self.method_params
        is_new = any(asked) and (earlier is None or asked != (earlier.method, earlier.method_params))
        if not is_new and (not config.uses_rope or length <= config.context_length):
            return None
        method = self.method or (config.extension or {}).get("method") or _default_method(config)
        return {"max_length": length, "method": method, **(self.method_params or {})}

    def check(self, plan: StagePlan) -> None:
        """Refuse settings that do not suit the model, as the stage has extended it."""

    def saved_config(self, config: BackboneConfig) -> BackboneConfig:
        """Return a config like that of the model that the stage saves, by which the next stage is planned."""
        return config

    def lora(self) -> Lora | None:
        """Return the LoRA that the stage trains, if it has one."""
        return None

    def freezes_weights(self) -> bool:
        """Whether only an edit trains, so that the model's own weights may stay in half precision or quantised."""
        return not self.trains or self.lora() is not None

    def quantises(self) -> bool:
        """Whether the weights are loaded in 4 bits."""
        return False

    def streams(self) -> bool:
        """Whether the data is read while training."""
        return False

    def longest_row(self, length: int) -> int | None:
        """Return the most tokens of an example, or None if it is no plain long row."""
        return None

    def cost(self, plan: StagePlan, data: StageData, args: TrainingArguments) -> Cost:
        """State the stage's passes, for the forecast of its memory and time. By default only its weights count."""
        return Cost()

    def uses(self, name: str) -> bool:
        """Whether a setting or a training argument has any effect on this stage."""
        if name not in Arguments.model_fields:
            return name in type(self).model_fields
        if name in OF_THE_LOSS:
            return name in self.loss_arguments
        return self.trains or bool(OF_THE_PLACE.fullmatch(name))

    @model_validator(mode="after")
    def _has_data(self) -> Self:
        if not self.data:
            raise InputError("Give the data to train on.")
        return self


def _default_method(config: BackboneConfig) -> str:
    """YaRN, unless the model is built around its windows, which `extend` would keep too."""
    method = untrained_method(config)
    return method if method in methods_with("window") else "yarn"
