"""A trainer that records its run in the model's history, writes the model's card, and uploads the model."""

import contextlib
import math
import re
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo
from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import TrainOutput

from hf_longctx.checkpoints.adapters.adapter import saving_adapter
from hf_longctx.hub.folder import FACTS, update_card
from hf_longctx.hub.upload import Repository
from hf_longctx.messages import InputError, logger, say_once
from hf_longctx.models.config import BackboneConfig
from hf_longctx.models.publishing import NO_HISTORY, extension_of
from hf_longctx.models.stock.config import StockConfig

_SETTINGS = ("learning_rate", "lr_scheduler_type", "warmup_steps", "weight_decay", "optim", "bf16", "fp16", "seed")
_RESULT = re.compile(r"(eval_|longctx/).*(?<!runtime)(?<!per_second)")
_METADATA = {"license": "license", "language": "language", "tags": "tags", "dataset_tags": "datasets"}


def record_run(config: BackboneConfig, keep: int | None = None, **fields: object) -> None:
    """Add a run under the config's present extension to its history, after the first `keep` runs or after all."""
    history = NO_HISTORY | (config.history or {})
    config.history = history | {"runs": [*history["runs"][:keep], {"extension": extension_of(config), **fields}]}


class PublishingTrainer(Trainer):
    """Keeps the history and the card of one of our models. With any other model, it behaves as `Trainer` does."""

    data_names: tuple[str, ...] = ()  # for the card; a recipe sets both
    recipe_settings: dict[str, object] | None = None
    _earlier_runs: int | None = None  # how many stand before this one in the history

    @property
    def _has_card(self) -> bool:
        return isinstance(getattr(self.model, "config", None), BackboneConfig | StockConfig)

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: object, **kwargs: object) -> TrainOutput:
        if self._has_card:
            runs = (self.model.config.history or NO_HISTORY)["runs"]
            goes_on = resume_from_checkpoint and runs and runs[-1]["settings"] == self._settings()
            self._earlier_runs = len(runs) - 1 if goes_on else len(runs)
        output = super().train(resume_from_checkpoint, *args, **kwargs)
        self._record()
        return output

    def evaluate(self, *args: object, **kwargs: object) -> dict[str, float]:
        metrics = super().evaluate(*args, **kwargs)
        self._record()
        return metrics

    def _settings(self) -> dict[str, object]:
        args, adapter = self.args, getattr(self.model, "active_peft_config", None)
        settings = {name: getattr(value, "value", value) for name in _SETTINGS if (value := getattr(args, name))}
        settings["rows_per_step"] = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
        alpha = getattr(adapter, "lora_alpha", None)
        lora = {"lora_rank": adapter.r, "lora_alpha": alpha} if adapter and alpha is not None else {}
        return (self.recipe_settings or {}) | lora | settings

    def _record(self) -> None:
        """Put this run, as far as it has come, in the model's history."""
        if self._earlier_runs is None or not self.state.global_step:
            return
        state = self.state
        logged = {k: v for line in state.log_history if line.get("step") == state.global_step for k, v in line.items()}
        logged = {name: value for name, value in logged.items() if isinstance(value, float) and math.isfinite(value)}
        progress = {"steps": f"{state.global_step} of {state.max_steps}"}
        progress |= {name: logged[name] for name in ("epoch", "train_loss") if name in logged}
        stale = self.args.load_best_model_at_end  # the weights may be those of another step
        results = {name: value for name, value in logged.items() if _RESULT.fullmatch(name) and not stale}
        run = {"data": list(self.data_names), "settings": self._settings(), "progress": progress, "results": results}
        record_run(self.model.config, self._earlier_runs, **run)

    def _save(self, output_dir: str | None = None, *args: object, **kwargs: object) -> None:
        folder, writes = Path(output_dir or self.args.output_dir), self._has_card and self.args.should_save
        self._record()
        token, self.args.hub_token = self.args.hub_token, None  # the arguments are pickled into the folder
        try:
            is_adapter = writes and hasattr(self.model, "peft_config")
            with saving_adapter(self.model, folder) if is_adapter else contextlib.nullcontext():
                super()._save(output_dir, *args, **kwargs)
        finally:
            self.args.hub_token = token
        if writes:
            update_card(folder)  # it has a tokenizer now

    def _save_whole(self, output_dir: str | None = None) -> None:
        self.save_model(output_dir, _internal_call=True)

    def create_model_card(self, *args: object, **kwargs: object) -> None:
        """Add `license`, `language`, `tags` and `dataset_tags` to the card, which every save writes."""
        if not self._has_card:
            return super().create_model_card(*args, **kwargs)
        metadata = {}
        for name, value in (dict(zip(("language", "license", "tags"), args)) | kwargs).items():
            if value and name in _METADATA:
                metadata[_METADATA[name]] = [value] if isinstance(value, str) and name != "license" else value
            elif value and name != "model_name":
                say_once(f"{name} is ignored: the card is written from the model's own history.")
        if self.is_world_process_zero() and Path(self.args.output_dir, FACTS).is_file():
            update_card(Path(self.args.output_dir), metadata=metadata)

    def init_hf_repo(self, token: str | None = None, *args: Any, **kwargs: Any) -> None:
        if not self._has_card:
            super().init_hf_repo(token, *args, **kwargs)
        elif self.is_world_process_zero():
            self.hub_model_id = repository_for(self.args, token, *args, **kwargs).name

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        **kwargs: Any,
    ) -> CommitInfo | Future[CommitInfo] | None:
        """Upload the model, its tokenizer and its card, and nothing else of `output_dir`. This always blocks.

        `base` is the Hub id of an adapter's base model, if that was loaded from a folder.
        """
        if not self._has_card:
            return super().push_to_hub(commit_message, blocking, token, revision, **kwargs)
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        private, base = kwargs.pop("private", None), kwargs.pop("base", None)
        self._save_whole()
        if not self.is_world_process_zero():
            return None
        self.create_model_card(**kwargs)
        repository = repository_for(self.args, token, private, revision)
        done = Future[CommitInfo]()
        done.set_result(repository.upload(Path(self.args.output_dir), base, commit_message=commit_message))
        return done.result() if blocking else done

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if not self._has_card:
            super()._push_from_checkpoint(checkpoint_folder)
        elif self.is_world_process_zero() and self.args.hub_strategy != "end":
            if self.args.hub_strategy != "every_save":
                say_once("Of each checkpoint, only the model is pushed. The optimiser's state stays here.")
            try:
                message = f"Step {self.state.global_step} of training"
                repository_for(self.args).upload(Path(checkpoint_folder), commit_message=message)
            except InputError as error:
                logger.warning(f"This checkpoint was not pushed, and training goes on. {error}")


def repository_for(
    args: TrainingArguments, token: str | None = None, private: bool | None = None, revision: str | None = None
) -> Repository:
    name = args.hub_model_id or Path(args.output_dir).resolve().name
    private = args.hub_private_repo if private is None else private
    return Repository(name, token or args.hub_token, private, revision or args.hub_revision)
