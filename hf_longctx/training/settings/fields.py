"""The base of every group of settings, and the settings that belong to a whole run."""

import enum
import types
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from hf_longctx.messages import InputError, check_known, check_sizes
from hf_longctx.training.settings.lengths import read_length
from hf_longctx.training.settings.yaml_text import read_mapping

Dtype = Literal["auto", "float32", "bfloat16", "float16"]
SourceSetting = str | dict[str, Any]  # what `as_source` takes

# Marks a setting that changes what a stage learns. If no stage can heed it, it is refused and not merely named.
BINDING = object()


def _as_length(value: object, info: ValidationInfo) -> object:
    return read_length(value, (info.context or {}).get("model")) if isinstance(value, str) else value


Length = Annotated[int, BeforeValidator(_as_length)]  # such as 16k, or 4x of the model in the validation's context


class Settings(BaseModel):
    """Settings as users write them. One value may stand for a list of one, and YAML text for a mapping."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    @classmethod
    def read(cls, values: Mapping[str, object], model: str | None = None) -> Self:
        """Validate the values, or raise an `InputError` for the first fault. `model` is needed for a length like 4x."""
        try:
            return cls.model_validate(values, context={"model": model})
        except ValidationError as error:
            raise _input_error(error) from None

    @model_validator(mode="before")
    @classmethod
    def _known_names(cls, values: Any) -> Any:
        if isinstance(values, Mapping):
            check_known("setting", map(str, values), cls.model_fields)
        return values

    @field_validator("*", mode="before")
    @classmethod
    def _in_any_shape(cls, value: Any, info: ValidationInfo) -> Any:
        name = str(info.field_name)
        kinds = kinds_of(cls.model_fields[name].annotation)
        if isinstance(value, list) and list not in kinds:
            if len(value) != 1:
                raise InputError(f"{name} takes one value, not a list.")
            value = value[0]
        if isinstance(value, bool) and bool not in kinds:  # YAML reads the strategy `no` as false
            return "yes" if value else "no"
        if isinstance(value, str | dict) and kinds == {list}:
            return [value]
        if isinstance(value, str) and kinds == {dict}:
            return read_mapping(value, name)
        return value

    @model_validator(mode="after")
    def _not_too_large(self) -> Self:
        for name, value in self:
            check_sizes(value if isinstance(value, dict) else {name: value})
        return self


def kinds_of(annotation: Any) -> set[type]:
    """Return the plain types that an annotation admits, apart from None. A group of settings counts as a dict."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        return kinds_of(arguments[0])
    if origin in (typing.Union, types.UnionType):
        return set().union(*map(kinds_of, arguments))
    if origin is Literal:
        return set(map(type, arguments))
    kind = origin or annotation
    if issubclass(kind, BaseModel | enum.Enum):
        return {dict if issubclass(kind, BaseModel) else str}
    return {kind} - {types.NoneType}


def _input_error(error: ValidationError) -> InputError:
    first = error.errors()[0]
    if isinstance(cause := first.get("ctx", {}).get("error"), InputError):
        return cause
    return InputError(f"{first['loc'][0]}: {first['msg']}, not {first['input']!r}.")


class RunSettings(Settings):
    """The settings that stand at the top of a recipe, and in none of its stages."""

    model: str | None = Field(None, description="The checkpoint to start from: a Hub id or a folder.")
    architecture: dict[str, Any] | None = Field(
        None, description="Or the config fields of a new model; with `mixers`, a hybrid."
    )
    tokenizer: str | None = Field(None, description="A Hub id or a folder. Default: the model's.")
    output_dir: str = Field("", description="A new or empty folder for the model.")
    resume: bool = Field(False, description="Go on with the run in output_dir, from its last whole checkpoint.")
    eval_questions: list[str] | None = Field(None, description="Files of your own questions, for the verdict.")
    verdict_rows: int | None = Field(None, ge=1, le=100_000, description="The most rows that the verdict may read.")
    push_failed: bool = Field(False, description="With push_to_hub, also push a model whose verdict has failed.")

    @property
    def output(self) -> Path:
        return Path(self.output_dir).expanduser()

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if not self.output_dir:
            raise InputError("Give an output_dir for the trained model.")
        if (self.model is None) == (self.architecture is None):
            raise InputError("Give either a model to start from, or the architecture of a new one.")
        if self.architecture is not None and self.tokenizer is None:
            raise InputError("A new architecture needs a tokenizer.")
        return self
