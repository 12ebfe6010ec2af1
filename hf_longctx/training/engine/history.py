"""Records training in a model's history, from which its card is written."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence

from transformers import PreTrainedConfig, PreTrainedModel, TrainerCallback, TrainerState, TrainingArguments

from hf_longctx.models.publishing import NO_HISTORY, extension_of

_SETTINGS = ("learning_rate", "lr_scheduler_type", "warmup_steps", "weight_decay", "optim", "bf16", "fp16", "seed")
_RESULT = re.compile(r"(eval_|longctx/).*(?<!runtime)(?<!per_second)")


def runs_of(config: PreTrainedConfig) -> list[dict]:
    return (config.history or NO_HISTORY)["runs"]


def record_run(config: PreTrainedConfig, keep: int | None = None, trained: bool = True, **fields: object) -> None:
    """Add a run to the config's history, after the first `keep` runs or after all.

    A run names the extension that the weights are trained for. One that has not `trained` them leaves that as it was.
    """
    earlier = runs_of(config)[:keep]
    last_trained = earlier[-1]["extension"] if earlier else None
    extension = extension_of(config) if trained else last_trained
    run = {"extension": extension, "data": [], "settings": {}, "progress": {}, "results": {}} | fields
    config.history = NO_HISTORY | (config.history or {}) | {"runs": [*earlier, run]}


class History(TrainerCallback):
    """Keeps a run's entry in the history up to date, so that whatever is saved tells how far it has come.

    With `keep`, the entry follows that many runs, and all training that this callback sees adds to it, as a stage's
    phases do. Without it, each call of `train` is a run.
    """

    def __init__(
        self, data: Sequence[str] = (), settings: Mapping[str, object] | None = None, keep: int | None = None
    ) -> None:
        self.data = list(data)
        self.settings = dict(settings or {})
        self.keep = keep
        self.is_shared = keep is not None
        self.earlier_steps = 0  # of the phases before the present one
        self.steps = 0

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: object, model: PreTrainedModel, **_: object
    ) -> None:
        if self.is_shared:
            self.earlier_steps += self.steps
            return
        runs = runs_of(model.config)
        # A model that was loaded from the checkpoint holds the beginning of this run already.
        goes_on = bool(runs) and runs[-1]["progress"].get("steps", "").startswith(f"{state.global_step} of ")
        goes_on = goes_on and runs[-1]["settings"] == self._settings(args, model)
        self.keep = len(runs) - 1 if goes_on else len(runs)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: object, model: PreTrainedModel, **_: object
    ) -> None:
        if self.keep is None or not state.global_step:
            return
        self.steps = state.global_step
        logged = _logged_at_this_step(state)
        progress: dict[str, object] = {
            "steps": f"{self.earlier_steps + self.steps} of {self.earlier_steps + state.max_steps}"
        }
        progress |= {name: logged[name] for name in ("epoch", "train_loss") if name in logged}
        is_stale = args.load_best_model_at_end  # the weights may be those of another step
        results = {name: value for name, value in logged.items() if _RESULT.fullmatch(name) and not is_stale}
        settings = self._settings(args, model)
        record_run(model.config, self.keep, data=self.data, settings=settings, progress=progress, results=results)

    on_log = on_step_end

    def _settings(self, args: TrainingArguments, model: PreTrainedModel) -> dict[str, object]:
        settings = {name: getattr(value, "value", value) for name in _SETTINGS if (value := getattr(args, name))}
        settings["rows_per_step"] = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
        adapter = getattr(model, "active_peft_config", None)
        if adapter is not None and hasattr(adapter, "lora_alpha"):
            settings = {"lora_rank": adapter.r, "lora_alpha": adapter.lora_alpha} | settings
        return self.settings | settings


def _logged_at_this_step(state: TrainerState) -> dict[str, float]:
    latest = list(itertools.takewhile(lambda line: line.get("step") == state.global_step, reversed(state.log_history)))
    logged = {name: value for line in reversed(latest) for name, value in line.items()}
    return {name: value for name, value in logged.items() if isinstance(value, float) and math.isfinite(value)}
