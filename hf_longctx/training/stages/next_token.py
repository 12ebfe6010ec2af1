"""Trains on the next token, in packed rows: on every token, or in chats only on the answers."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

import pyarrow.compute as pc
from datasets import Dataset
from pydantic import Field
from transformers import PreTrainedTokenizerBase, TrainingArguments

from hf_longctx.data.collate import PackingCollator
from hf_longctx.data.pack import document_lengths, pack_dataset
from hf_longctx.data.rows import Overflow, Strategy
from hf_longctx.messages import InputError
from hf_longctx.planning.cost import Cost
from hf_longctx.training.engine.phases import Phase
from hf_longctx.training.settings.fields import BINDING
from hf_longctx.training.stages.base.arguments import OF_THE_LOSS
from hf_longctx.training.stages.base.data import Rows, StageData, mix, read_texts, shuffled
from hf_longctx.training.stages.base.plan import StagePlan
from hf_longctx.training.stages.base.stage import Work
from hf_longctx.training.stages.base.tuning import OnRows, add_chat_stops

_SAMPLED_OF_A_STREAM = 1000  # rows, which stand for all of it


class Pretrain(OnRows):
    """Trains on every token."""

    packing: Strategy = Field("best_fit", description="How rows are filled: best_fit or concatenate.")
    overflow: Overflow = Field(
        "split", description="For a document longer than a row: split, split_texts, truncate or drop."
    )
    cut_answers: bool = Field(False, description="Cut a long chat anywhere, and not only after an answer.")
    across_documents: Annotated[bool, BINDING] = Field(False, description="Let the documents of a row see each other.")
    pose: Annotated[bool, BINDING] = Field(
        False, description="Spread the positions of shorter rows over max_length (PoSE)."
    )

    loss_arguments = OF_THE_LOSS
    measures_perplexity = True

    def default_arguments(self) -> dict[str, Any]:
        return {"learning_rate": 2e-4} if self.lora_rank else {}  # an adapter starts at zero, with few weights to move

    def check(self, plan: StagePlan) -> None:
        if self.pose and not (plan.config.uses_rope and plan.row_length < plan.length):
            raise InputError("pose needs a model with RoPE, and a row_length below max_length.")
        if self.pose and plan.config.self_extend:
            raise InputError("pose does not go with self_extend, which groups positions only in rows that are long.")

    def read_data(self, plan: StagePlan, tokenizer: PreTrainedTokenizerBase) -> StageData:
        data = read_texts(plan, tokenizer)
        pack = partial(pack_dataset, overflow=self.overflow, strategy=self.packing, cut_answers=self.cut_answers)
        parts = [pack(part, plan.row_length) for part in data.parts]
        rows = mix(plan, parts)
        sampled = itertools.islice(rows, _SAMPLED_OF_A_STREAM if self.streaming else None)
        if not any(max(row["labels"]) >= 0 for row in sampled):
            raise InputError(f"No answer is left in rows of {plan.row_length:,} tokens. Raise the length.")
        reach = plan.length if self.pose else max(self._longest_stretch(part, plan.row_length) for part in parts)
        return replace(data, rows=rows, eval_rows=data.held_out or None, reach=reach)

    def cost(self, plan: StagePlan, data: StageData, args: TrainingArguments) -> Cost:
        """Count every row as the longest, and as filled with the longest document."""
        cost = super().cost(plan, data, args)
        if not isinstance(data.rows, Dataset):
            return cost
        longest, (passes,) = int(document_lengths(data.rows).max()), cost.in_steps
        document = min(data.reach or longest, longest)
        return cost._replace(in_steps=[passes._replace(tokens=document, rows=passes.rows * longest / document)])

    def phases(self, work: Work) -> Iterator[Phase]:
        plan, data = work.plan, work.data
        pose_length = plan.length if self.pose else None
        collate = PackingCollator(across_documents=self.across_documents, pose_length=pose_length, seed=work.args.seed)
        yield Phase(shuffled(data.rows, plan, work.args), edit=self.lora(), collate=collate, eval_data=data.eval_rows)
        add_chat_stops(work, "labels")

    def _longest_stretch(self, rows: Rows, most: int) -> int:
        """Return the most tokens that see each other in any of the rows."""
        if isinstance(rows, Dataset) and self.across_documents:
            return int(document_lengths(rows).max())
        if isinstance(rows, Dataset):
            batches = rows.with_format("arrow").select_columns("position_ids").iter(_SAMPLED_OF_A_STREAM)
            return max(pc.max(pc.list_flatten(batch["position_ids"])).as_py() + 1 for batch in batches)
        longest = 0
        for row in itertools.islice(rows, _SAMPLED_OF_A_STREAM):
            longest = max(longest, len(row["input_ids"]) if self.across_documents else max(row["position_ids"]) + 1)
            if longest == most:
                break
        return longest


class Sft(Pretrain):
    """Trains on every token of a plain text, and on the answers of a chat."""

    shape = "sft"
