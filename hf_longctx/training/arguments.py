"""Training arguments with defaults that suit long rows."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from accelerate.utils import parse_flag_from_env
from transformers import TrainingArguments

from hf_longctx.compat import CHECKPOINTING
from hf_longctx.messages import InputError

LONG_ROW_OPTIONS = ("offload_checkpoints", "chunk_size", "carry_state", "sequence_parallel_size")


def default_bf16(arguments: Mapping[str, Any]) -> bool:
    """Whether a run with these training arguments gets bfloat16 mixed precision, if it does not set `bf16`."""
    chosen_elsewhere = arguments["fp16"] or arguments["deepspeed"] or "ACCELERATE_MIXED_PRECISION" in os.environ
    if chosen_elsewhere or arguments["use_cpu"] or parse_flag_from_env("ACCELERATE_USE_CPU"):
        return False
    return torch.cuda.is_available() and not torch.version.hip and torch.cuda.get_device_capability()[0] >= 8


@dataclass
class LongCtxTrainingArguments(TrainingArguments):
    """transformers' own, with the options of docs/scale.md and other defaults: one row per batch, gradient
    checkpointing, and bfloat16 mixed precision on a GPU that has it."""

    per_device_train_batch_size: int = field(default=1, metadata={"help": "Rows per device in a training batch."})
    per_device_eval_batch_size: int = field(default=1, metadata={"help": "Rows per device in an evaluation batch."})
    gradient_checkpointing: bool | None = field(default=None, metadata={"help": "Recompute layers in backward."})
    logging_steps: float = field(default=10, metadata={"help": "Steps between log lines."})
    bf16: bool | None = field(default=None, metadata={"help": "Mixed precision. Default: on a GPU of sm_80 or later."})

    offload_checkpoints: bool = field(default=False, metadata={"help": "Keep the layers' inputs in host memory."})
    chunk_size: int | None = field(default=None, metadata={"help": "Train on a row this many tokens at a time."})
    carry_state: bool = field(default=False, metadata={"help": "Start Mamba layers where the last row ended."})
    sequence_parallel_size: int = field(default=1, metadata={"help": "Ranks that share each row."})

    def __post_init__(self) -> None:
        if self.bf16 is None:
            self.bf16 = default_bf16(vars(self))
        given = [on for on in (self.gradient_checkpointing, getattr(self, CHECKPOINTING)) if on is not None]
        self.gradient_checkpointing = None
        setattr(self, CHECKPOINTING, all(given))
        # Each rank reads its own batches: packed ones differ in length, so one rank cannot hand them out.
        if self.accelerator_config is None:
            self.accelerator_config: Any = {"dispatch_batches": False}
        if self.offload_checkpoints:
            options = f"{CHECKPOINTING}_kwargs"
            setattr(self, options, {"offload": True, **(getattr(self, options) or {})})
        super().__post_init__()
        if self.fsdp_plugin_args and "state_dict_type" not in self.fsdp_config:
            self.fsdp_plugin_args["state_dict_type"] = "SHARDED_STATE_DICT"
        self.dataloader_pin_memory: bool = self.dataloader_pin_memory and torch.accelerator.is_available()
        self._check()

    def _check(self) -> None:
        if not 0 <= self.learning_rate < math.inf:
            raise InputError(f"learning_rate must be a number of 0 or more, not {self.learning_rate}.")
        ranks = self.sequence_parallel_size
        if ranks < 1 or self.world_size % ranks:
            raise InputError(
                f"sequence_parallel_size={ranks} must divide the {self.world_size} ranks. Launch with torchrun."
            )
        if ranks > 1 and not self.average_tokens_across_devices:
            raise InputError("sequence_parallel_size needs average_tokens_across_devices.")
        if self.fsdp and self.world_size == 1:
            raise InputError("fsdp needs several ranks. Launch with torchrun.")
        if self.chunk_size is not None and self.chunk_size < 1:
            raise InputError(f"chunk_size must be positive, not {self.chunk_size}.")
        if (self.chunk_size or self.carry_state) and (ranks > 1 or self.fsdp):
            raise InputError("chunk_size and carry_state go with neither fsdp nor sequence_parallel_size.")
        if self.offload_checkpoints and not (getattr(self, CHECKPOINTING) and self.device.type != "cpu"):
            raise InputError("offload_checkpoints needs gradient checkpointing, and a GPU.")
