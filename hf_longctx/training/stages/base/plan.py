"""Describes one stage of a recipe: its plan, which is made before any weights load, and its report."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict

from hf_longctx.checkpoints.quantised import stored_bits
from hf_longctx.data.reading.sources import Source, as_source
from hf_longctx.evaluation.verdict import MOST_ROWS, VerdictReport
from hf_longctx.hub.names import public_name
from hf_longctx.inference.losses import Document
from hf_longctx.models.config import BackboneConfig
from hf_longctx.models.extension import Extension
from hf_longctx.training.settings.fields import RunSettings

if TYPE_CHECKING:
    from transformers import TrainingArguments

    from hf_longctx.training.stages.base.arguments import Arguments
    from hf_longctx.training.stages.base.stage import Stage


class StageReport(TypedDict):
    output_dir: str
    objective: str
    max_length: int
    row_length: int
    training: dict[str, float]
    log: list[dict[str, float]]
    perplexity: list[dict[str, float]]
    earlier_stages: list["StageReport"]
    verdict: NotRequired[VerdictReport | None]


@dataclass(frozen=True)
class StagePlan:
    run: RunSettings
    stage: "Stage"
    arguments: "Arguments"
    folder: Path
    start: str | None  # the checkpoint that the stage loads, or None for a new architecture
    original: BackboneConfig  # as the stage finds it
    config: BackboneConfig  # after any extension
    extension: Extension | None
    length: int
    sources: list[Source]
    eval_sources: list[Source]
    is_converted: bool = False  # this stage or an earlier one makes a hybrid
    is_added: bool = False  # it is the recall stage that the recipe did not name
    reserved: Sequence[Document] = ()  # text that another stage has held out, and that this one spares too
    is_first_format: bool = False  # it goes on with such a run, so its rows must stay as they were

    @property
    def row_length(self) -> int:
        return self.stage.longest_row(self.length) or self.length

    @property
    def has_verdict(self) -> bool:
        """Whether a run that ends with this stage is compared with the user's model."""
        is_changed = self.config.extension or self.stage.improves_reach or self.is_converted
        return self.run.model is not None and bool(is_changed)

    @property
    def verdict_tokens(self) -> int:
        """The most text that a verdict on this stage's model would read."""
        return self.config.context_length * (self.run.verdict_rows or MOST_ROWS) if self.has_verdict else 0

    @property
    def bits(self) -> int | None:
        """Of the linear layers' weights, if they are quantised."""
        return stored_bits(self.config) or (4 if self.stage.quantises() else None)

    @property
    def data_names(self) -> list[str]:
        return [public_name(str(as_source(source))) for source in self.stage.data or []]

    @property
    def held_out_names(self) -> list[str]:
        names = [public_name(str(as_source(source))) for source in self.stage.eval_data or []]
        return names or ["held-out parts of the training data"]

    def training_arguments(self, **changes: Any) -> "TrainingArguments":
        """Build the stage's arguments. The trainer pushes nothing, since only the final model may be pushed."""
        return self.arguments.build(**{"output_dir": str(self.folder), "push_to_hub": False} | changes)
