"""Training arguments with defaults that suit long rows."""

from dataclasses import dataclass, field

import torch
from transformers import TrainingArguments

from hf_longctx.compat import CHECKPOINTING


@dataclass
class LongCtxTrainingArguments(TrainingArguments):
    """transformers' own, with other defaults: one row per batch, and gradient checkpointing on."""

    per_device_train_batch_size: int = field(default=1, metadata={"help": "Rows per device in a training batch."})
    per_device_eval_batch_size: int = field(default=1, metadata={"help": "Rows per device in an evaluation batch."})
    gradient_checkpointing: bool | None = field(default=None, metadata={"help": "Recompute layers in backward."})
    logging_steps: float = field(default=10, metadata={"help": "Steps between log lines."})

    def __post_init__(self) -> None:
        given = [on for on in (self.gradient_checkpointing, getattr(self, CHECKPOINTING)) if on is not None]
        self.gradient_checkpointing = None
        setattr(self, CHECKPOINTING, all(given))
        super().__post_init__()
        self.dataloader_pin_memory: bool = self.dataloader_pin_memory and torch.accelerator.is_available()
