"""What the stages share that fine-tune a model: LoRA's settings, those of long rows, and the end of an answer."""

import itertools
import math
from collections.abc import Sized
from typing import Annotated, Self

from pydantic import Field, model_validator
from transformers import TrainingArguments

from hf_longctx.data.encode import Encoder
from hf_longctx.inference.answer import stop_tokens
from hf_longctx.messages import InputError
from hf_longctx.planning.cost import Cost, Passes
from hf_longctx.training.edits.lora import Lora
from hf_longctx.training.settings.fields import BINDING, Length
from hf_longctx.training.stages.base.data import StageData
from hf_longctx.training.stages.base.plan import StagePlan
from hf_longctx.training.stages.base.stage import Stage, Work

_SAMPLED_ROWS = 16


class WithLora(Stage):
    """A stage that can train a LoRA, also on weights in 4 bits. Its phases name `lora()` as their edit."""

    lora_rank: Annotated[int, BINDING] = Field(0, ge=0, description="The rank of LoRA; 0 trains every weight.")
    lora_alpha: float | None = Field(None, gt=0, description="Default: twice the rank.")
    lora_targets: list[str] | None = Field(
        None, description="Layers to adapt. Default: all linear layers and experts, but not the head."
    )
    lora_also_train: list[str] | None = Field(None, description="What to train in full beside LoRA: norms, embeddings.")
    load_in_4bit: Annotated[bool, BINDING] = Field(
        False, description="Train LoRA on weights in 4 bits (QLoRA), and merge it into the plain ones."
    )

    def lora(self) -> Lora | None:
        if not self.lora_rank:
            return None
        return Lora(self.lora_rank, self.lora_alpha, self.lora_targets, self.lora_also_train or ())

    def quantises(self) -> bool:
        return self.load_in_4bit

    @model_validator(mode="after")
    def _has_a_rank(self) -> Self:
        if not self.lora_rank and (self.lora_alpha or self.lora_targets or self.lora_also_train):
            raise InputError("lora_alpha, lora_targets and lora_also_train need a lora_rank.")
        if self.load_in_4bit and not self.lora_rank:
            raise InputError("Weights in 4 bits cannot be trained themselves, so load_in_4bit needs a lora_rank.")
        return self


class OnRows(WithLora):
    """A stage that trains on the user's records as they are, in rows of up to the context length."""

    streaming: Annotated[bool, BINDING] = Field(False, description="Read the data while training. Needs max_steps.")
    row_length: Annotated[Length | None, BINDING] = Field(
        None, ge=2, description="The most tokens of a packed row or a pair. Default: max_length."
    )

    reads_by_layer = True

    def streams(self) -> bool:
        return self.streaming

    def longest_row(self, length: int) -> int:
        return self.row_length or length

    def cost(self, plan: StagePlan, data: StageData, args: TrainingArguments) -> Cost:
        size, each_step = args.per_device_train_batch_size, args.gradient_accumulation_steps
        if args.max_steps > 0 or not isinstance(data.rows, Sized):
            steps = max(args.max_steps, 0)
            batches = float(steps * each_step)
        else:
            rounded = math.floor if args.dataloader_drop_last else math.ceil
            in_an_epoch = rounded(len(data.rows) / (args.train_batch_size * args.world_size))
            steps = math.ceil(args.num_train_epochs * max(math.ceil(in_an_epoch / each_step), 1))
            batches = args.num_train_epochs * in_an_epoch
        return Cost(steps, [Passes(batches, plan.row_length, backward=True, rows=size)])


def add_chat_stops(work: Work, column: str) -> None:
    """Let the model stop at the tokens that end an answer, if `column` of the first rows teaches them.

    A base model would otherwise write on past the end of its turn.
    """
    try:
        template = Encoder(work.tokenizer).template
    except InputError:  # there is none, so there are no chats
        return
    taught = {token for row in itertools.islice(work.data.rows or (), _SAMPLED_ROWS) for token in row[column]}
    ends = taught & set(work.tokenizer.convert_tokens_to_ids(template.stop_tokens()))
    usual = stop_tokens(work.model)
    if new := sorted(ends - set(usual)):
        work.model.generation_config.eos_token_id = [*usual, *new]
