"""Training arguments with defaults that suit long rows."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from accelerate.utils import parse_flag_from_env
from transformers import TrainingArguments

from hf_longctx.compat import CHECKPOINTING
from hf_longctx.messages import LARGEST_SIZE, InputError
from hf_longctx.models import features

_COUNTS = ("chunk_size", "per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps")
_RANGES = {
    **dict.fromkeys(_COUNTS, (1, LARGEST_SIZE)),
    **dict.fromkeys(("adam_beta1", "adam_beta2", "label_smoothing_factor"), (0, 1)),
    **dict.fromkeys(("learning_rate", "weight_decay", "adam_epsilon", "save_minutes"), (0, LARGEST_SIZE)),
    "seed": (0, 2**32 - 1),
}
_FSDP_WRAPPING = ("activation_checkpointing", "auto_wrap_policy", "min_num_params", "xla")


def refuse_for_our_models(args: TrainingArguments) -> None:
    """Refuse the settings that would silently do nothing to one of our models, or train it wrongly."""
    if args.use_liger_kernel:
        raise InputError("use_liger_kernel does not apply to these models, which have fused kernels of their own.")
    if any(getattr(args.parallelism_config, name, 1) > 1 for name in ("cp_size", "sp_size", "tp_size")):
        raise InputError("parallelism_config cannot split these models or their rows. Use sequence_parallel_size.")
    if args.fsdp and (keys := [key for key in _FSDP_WRAPPING if args.fsdp_config.get(key)]):
        raise InputError(f"These models are sharded and checkpointed by block. Remove {keys[0]} from fsdp_config.")


def long_row_features(args: TrainingArguments) -> list[features.Feature]:
    """Return the ways of reading a long row that the arguments ask for. Not every model has them."""
    unset: dict[features.Feature, object] = {"chunk_size": None, "carry_state": False, "sequence_parallel_size": 1}
    return [name for name, default in unset.items() if getattr(args, name, default) != default]


def default_bf16(arguments: Mapping[str, object]) -> bool:
    """Whether a run with these training arguments gets bfloat16 mixed precision, if it does not set `bf16`."""
    chosen_elsewhere = arguments["fp16"] or arguments["deepspeed"] or "ACCELERATE_MIXED_PRECISION" in os.environ
    if chosen_elsewhere or arguments["use_cpu"] or parse_flag_from_env("ACCELERATE_USE_CPU"):
        return False
    return torch.cuda.is_available() and not torch.version.hip and torch.cuda.get_device_capability()[0] >= 8


@dataclass
class LongCtxTrainingArguments(TrainingArguments):
    """`TrainingArguments` with the options of docs/guides/scale.md and other defaults: one row per batch, gradient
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
    save_minutes: float = field(default=10, metadata={"help": "The most minutes between checkpoints; 0 for no limit."})
    keep_bf16_weights: bool = field(default=False, metadata={"help": "Train bfloat16 weights without casting them."})

    def __post_init__(self) -> None:
        if self.bf16 is None:
            self.bf16 = default_bf16(vars(self))
        given = [on for on in (self.gradient_checkpointing, getattr(self, CHECKPOINTING)) if on is not None]
        self.gradient_checkpointing = None
        setattr(self, CHECKPOINTING, all(given))
        if self.offload_checkpoints:
            options = f"{CHECKPOINTING}_kwargs"
            setattr(self, options, {"offload": True, **(getattr(self, options) or {})})
        super().__post_init__()
        # Each rank reads its own batches: packed ones differ in length, so one rank cannot hand them out.
        self.accelerator_config.dispatch_batches = bool(self.accelerator_config.dispatch_batches)
        if self.fsdp_plugin_args and "state_dict_type" not in self.fsdp_config:
            self.fsdp_plugin_args["state_dict_type"] = "SHARDED_STATE_DICT"
        self.dataloader_pin_memory: bool = self.dataloader_pin_memory and torch.accelerator.is_available()
        self._check()

    def _check(self) -> None:
        for name, (least, most) in _RANGES.items():
            if (value := getattr(self, name)) is not None and not least <= value <= most:
                raise InputError(f"{name} must be a number from {least} to {most:,}, not {value}.")
        ranks = self.sequence_parallel_size
        if ranks < 1 or self.world_size % ranks:
            raise InputError(
                f"sequence_parallel_size={ranks} must divide the {self.world_size} ranks. Launch with torchrun."
            )
        if ranks > 1 and not self.average_tokens_across_devices:
            raise InputError("sequence_parallel_size needs average_tokens_across_devices.")
        if self.fsdp and self.world_size == 1:
            raise InputError("fsdp needs several ranks. Launch with torchrun.")
        if (self.chunk_size or self.carry_state) and (ranks > 1 or self.fsdp):
            raise InputError("chunk_size and carry_state go with neither fsdp nor sequence_parallel_size.")
        if self.offload_checkpoints and not (getattr(self, CHECKPOINTING) and self.device.type != "cpu"):
            raise InputError("offload_checkpoints needs gradient checkpointing, and a GPU.")
