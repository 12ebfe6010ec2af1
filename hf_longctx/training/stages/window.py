"""Keeps full attention in the layers that need it, and gives the others a window."""

from typing import Any

from pydantic import Field
from transformers import TrainingArguments

from hf_longctx.messages import logger
from hf_longctx.planning.cost import Cost, Passes
from hf_longctx.planning.memory import cache_bytes
from hf_longctx.training.engine.phases import Numbers
from hf_longctx.training.settings.fields import Length, Settings
from hf_longctx.training.stages.base.data import StageData
from hf_longctx.training.stages.base.plan import StagePlan
from hf_longctx.training.stages.base.stage import Stage, Work
from hf_longctx.training.windowing.choose import SAMPLES, plan_windows, window_layers

_QUESTION_TOKENS = 400  # in a row, roughly


class WindowParams(Settings):
    """The arguments of `window_layers`, which has their defaults and checks their ranges."""

    keep: float | None = None
    window: Length | None = None
    sinks: int | None = None
    original_rope: bool | None = None
    length: Length | None = None
    samples: int | None = None


class Window(Stage):
    """Trains nothing. It measures which layers read far back."""

    window_params: WindowParams | None = Field(None, description="Arguments of window_layers, such as {keep: 0.25}.")

    trains = False

    def check(self, plan: StagePlan) -> None:
        plan_windows(plan.config, **self._given())

    def cost(self, plan: StagePlan, data: StageData, args: TrainingArguments) -> Cost:
        """Each row is read three times. In two of them, its questions are asked again from each layer that is tried."""
        given, full = self._given(), len(plan.config.full_attention_layers)
        windows, samples = plan_windows(plan.config, **given), given.get("samples", SAMPLES)
        questions, tried = min(_QUESTION_TOKENS, windows.length // 2), full + (full + windows.kept) // 2
        reading = Passes(3 * samples, windows.length, scored=0)
        asking = Passes(tried * samples, questions, keys=windows.length - questions, layers=0.5, scored=0.25)
        keys = sum(cache_bytes(plan.config, windows.length, 0, 4).values())
        return Cost(0, besides=[reading, asking], held_bytes=keys)

    def change_model(self, work: Work) -> Numbers:
        found = window_layers(work.model, work.tokenizer, work.texts(), seed=work.args.seed, **self._given())
        logger.info(f"The layers that keep full attention are {', '.join(map(str, found['full_layers']))}.")
        return {
            "loss_before": found["loss_before"],
            "loss_after": found["loss_after"],
            "cache_share": found["cache_share"],
        }

    def _given(self) -> dict[str, Any]:
        return self.window_params.model_dump(exclude_none=True) if self.window_params else {}
