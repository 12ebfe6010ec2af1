"""Describes one stage of a recipe: its plan, which is made before any weights load, and its report."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import torch
from transformers import AutoModelForCausalLM

from hf_longctx.checkpoints.by_layer import open_in_4_bits, open_unread
from hf_longctx.checkpoints.load import from_checkpoint
from hf_longctx.checkpoints.quantised import stored_bits, unquantised
from hf_longctx.data.reading.sources import Source, as_source
from hf_longctx.evaluation.verdict import VerdictReport
from hf_longctx.hub.names import public_name
from hf_longctx.models.causal_lm import CausalLM
from hf_longctx.models.config import BackboneConfig
from hf_longctx.models.stock.config import StockConfig, plain_config
from hf_longctx.models.stock.probe import adopt_and_probe
from hf_longctx.training.recipe.fields import Stage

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

    @property
    def bits(self) -> int | None:
        """Of the linear layers' weights, if they are quantised."""
        return stored_bits(self.config) or (4 if self.recipe.load_in_4bit else None)

    def load_model(self, device: torch.device, by_layer: bool = False) -> CausalLM:
        """Load the stage's model onto the device. `by_layer` leaves it on the host, and its layers unread."""
        dtype = self.weight_dtype(device)
        if by_layer:
            return self._random_model(dtype) if self.start is None else open_unread(self.start, dtype)
        if self.start is not None and self.recipe.load_in_4bit and not stored_bits(self.config):
            return open_in_4_bits(self.start, dtype, device)
        if self.bits:
            options = {"load_in_4bit": True} if self.start is None else {}
            source = self.start or self._random_model(dtype)
            return from_checkpoint(source, copy=False, dtype=dtype, device_map=device, **options)
        model = self._random_model(dtype) if self.start is None else from_checkpoint(self.start, dtype=dtype)
        return model.to(device)

    def _random_model(self, dtype: str) -> CausalLM:
        config = unquantised(self.config)
        options = {"dtype": config.dtype if dtype == "auto" else getattr(torch, dtype)}
        if isinstance(config, StockConfig):
            return adopt_and_probe(
                AutoModelForCausalLM.from_config(plain_config(config), **options, attn_implementation="eager")
            )
        return AutoModelForCausalLM.from_config(config, **options)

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
