"""Keeps full attention in the layers that need it, and gives the others a window."""

from typing import Any

from pydantic import Field

from hf_longctx.messages import logger
from hf_longctx.training.engine.phases import Numbers
from hf_longctx.training.recall.text import Texts
from hf_longctx.training.settings.fields import Length, Settings
from hf_longctx.training.stages.base.plan import StagePlan
from hf_longctx.training.stages.base.stage import Stage, Work
from hf_longctx.training.windowing.choose import plan_windows, window_layers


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

    def change_model(self, work: Work) -> Numbers:
        found = window_layers(work.model, work.tokenizer, texts_of(work), seed=work.args.seed, **self._given())
        logger.info(f"The layers that keep full attention are {', '.join(map(str, found['full_layers']))}.")
        return {
            "loss_before": found["loss_before"],
            "loss_after": found["loss_after"],
            "cache_share": found["cache_share"],
        }

    def _given(self) -> dict[str, Any]:
        return self.window_params.model_dump(exclude_none=True) if self.window_params else {}


def texts_of(work: Work) -> Texts:
    """Return the stage's documents, for drawing stretches of text by the sources' weights."""
    parts = [part.with_format("numpy") for part in work.data.parts]  # so that no draw makes a list of a whole book
    return Texts(parts, [source.weight for source in work.plan.sources if source.weight] or None)
