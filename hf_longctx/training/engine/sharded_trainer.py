"""The part of our trainers that shards a model with FSDP2, and saves it without gathering all of it."""

from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from hf_longctx.checkpoints.by_layer import save_by_layer
from hf_longctx.compat import enable_cpu_fsdp
from hf_longctx.training.engine import ranks
from hf_longctx.training.engine.guarded_trainer import GuardedTrainer


class ShardedTrainer(GuardedTrainer):
    """Under `fsdp`, a subclass calls `ranks.shard` on one of our models once `Trainer` has been set up."""

    _shards: tuple[list[Tensor], ...] = ()  # the parameters of each of the optimiser's groups

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        if self.args.fsdp_plugin_args:
            enable_cpu_fsdp(self.accelerator, self.args.fsdp_plugin_args)
            self.is_fsdp_enabled: bool = True

    @property
    def _is_sharded_by_us(self) -> bool:
        return getattr(self.model, "is_sharded_by_layer", False)

    def create_optimizer(self, *args: object, **kwargs: object) -> torch.optim.Optimizer:
        optimizer = super().create_optimizer(*args, **kwargs)
        if self._is_sharded_by_us:
            self._shards = tuple(list(group["params"]) for group in optimizer.param_groups)
        return optimizer

    def create_scheduler(self, *args: object, **kwargs: object) -> torch.optim.lr_scheduler.LRScheduler:
        """Give the optimiser its shards back, and create the schedule. accelerate has just matched them by their
        addresses, which mixes up all shards that are empty."""
        for index, parameters in enumerate(self._shards):
            self.optimizer.param_groups[index]["params"] = parameters
        return super().create_scheduler(*args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the whole model. Under FSDP, only the checkpoints that `Trainer` itself writes stay sharded."""
        if not self.is_fsdp_enabled or _internal_call:
            super().save_model(output_dir, _internal_call)
            return
        self._save_whole(output_dir)
        if self.args.push_to_hub:
            self.push_to_hub()

    def _save_whole(self, output_dir: str | None = None) -> None:
        writes, save = self.args.should_save, partial(self._save, output_dir)
        if not self.is_fsdp_enabled:
            super()._save_whole(output_dir)
        elif not self._is_sharded_by_us:
            if (weights := self.accelerator.get_state_dict(self.model)) and writes:
                save(weights)
        elif hasattr(self.model, "peft_config"):
            if weights := ranks.gather_adapter(self.model, keep=writes):
                save(weights)
        elif layers := ranks.gather_by_layer(self.model, keep=writes):
            save_by_layer(self.model, layers, Path(output_dir or self.args.output_dir), save)
