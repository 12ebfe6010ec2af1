"""Describes one stage of a recipe: its plan, which is made before any weights load, and its report."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import torch
from transformers import AutoModelForCausalLM

from hf_longctx.checkpoints.load import from_checkpoint
from hf_longctx.data.sources import Source, as_source
from hf_longctx.evaluation.verdict import VerdictReport
from hf_longctx.hub.names import public_name
from hf_longctx.models.causal_lm import CausalLM
from hf_longctx.models.config import BackboneConfig
from hf_longctx.models.stock.config import StockConfig, plain_config
from hf_longctx.models.stock.probe import adopt_and_probe
from hf_longctx.training.recipe import Stage

Extension = dict[str, Any]  # the arguments of extend_context
Numbers = dict[str, float]


class StageReport(TypedDict):
    output_dir: str
    objective: str
    max_length: int
    row_length: int
    training: Numbers
    log: list[Numbers]
    perplexity: list[Numbers]
    earlier_stages: list["StageReport"]
    verdict: NotRequired[VerdictReport | None]


@dataclass(frozen=True)
class StagePlan(Stage):
    start: str | None  # the checkpoint that the stage loads, or None for a new architecture
    config: BackboneConfig  # after any extension
    extension: Extension | None
    length: int
    original_length: int | None  # before the run's first extension, if there is one
    row_length: int
    sources: list[Source]
    eval_sources: list[Source]

    @property
    def folder(self) -> Path:
        return Path(self.arguments["output_dir"])

    @property
    def data_names(self) -> list[str]:
        return [public_name(str(as_source(source))) for source in self.recipe.data or []]

    @property
    def held_out_names(self) -> list[str]:
        names = [public_name(str(as_source(source))) for source in self.recipe.eval_data or []]
        return names or ["held-out parts of the training data"]

    def weight_dtype(self, device: torch.device) -> str:
        """Choose the weights' type. Small updates vanish in half precision, and most CPUs are faster in float32."""
        recipe = self.recipe
        return "float32" if recipe.dtype == "auto" and (device.type == "cpu" or not recipe.lora_rank) else recipe.dtype

    def load_model(self, device: torch.device) -> CausalLM:
        dtype = self.weight_dtype(device)
        if self.start is None and isinstance(self.config, StockConfig):
            model = AutoModelForCausalLM.from_config(
                plain_config(self.config), dtype=getattr(torch, dtype), attn_implementation="eager"
            )
            return adopt_and_probe(model.to(device))
        if self.start is None:
            return AutoModelForCausalLM.from_config(self.config, dtype=getattr(torch, dtype)).to(device)
        return from_checkpoint(self.start, dtype=dtype).to(device)

    def report(self, training: Numbers, log: list[Numbers], perplexity: list[Numbers]) -> StageReport:
        return {
            "output_dir": str(self.folder),
            "objective": self.recipe.objective,
            "max_length": self.length,
            "row_length": self.row_length,
            "training": training,
            "log": log,
            "perplexity": perplexity,
            "earlier_stages": [],
        }
