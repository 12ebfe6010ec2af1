"""The settings of `hf-longctx train`, other than transformers' training arguments."""

from dataclasses import dataclass, field
from typing import Any, Literal

from hf_longctx.data.rows import Overflow, Strategy
from hf_longctx.messages import InputError, check_sizes

Dtype = Literal["auto", "float32", "bfloat16", "float16"]


def _setting(default: Any, description: str) -> Any:
    return field(default=default, metadata={"help": description})


@dataclass
class Recipe:
    model: str | None = _setting(None, "The checkpoint to start from: a Hub id or a folder.")
    architecture: dict | None = _setting(None, "Or the config fields of a new model; with `mixers`, a hybrid.")
    tokenizer: str | None = _setting(None, "A Hub id or a folder. Default: the model's.")
    dtype: Dtype = _setting("auto", "The weights' type. Default: the checkpoint's for LoRA on a GPU, else float32.")

    max_length: int | None = _setting(None, "The context length to reach, such as 16k or 4x. Default: the model's.")
    method: str | None = _setting(None, "How to extend. Default: yarn, or for recall what suits the family.")
    method_params: dict | None = _setting(None, "The method's parameters, such as {rope_theta: 500000}.")

    objective: str = _setting("sft", "pretrain (on every token), sft (on answers only), dpo, recall or window.")
    dpo_params: dict | None = _setting(None, "Fields of TRL's DPOConfig, such as {beta: 0.1}.")

    data: list[str] | None = _setting(None, "Files, folders, Hub names, builtin:python, or {path: ..., weight: ...}.")
    columns: dict | None = _setting(None, "Other names for a record's fields, such as {text: body}.")
    skip_bad_rows: bool = _setting(False, "Count and leave out faulty records, and do not stop at the first.")
    streaming: bool = _setting(False, "Read the data while training. Needs max_steps.")
    eval_data: list[str] | None = _setting(None, "Held-out text. Default: the ends of the longest documents.")
    eval_documents: int = _setting(4, "How many documents to measure perplexity and the verdict on; 0 for none.")

    row_length: int | None = _setting(None, "Tokens per packed row. Default: max_length; for DPO, the original length.")
    packing: Strategy = _setting("best_fit", "How rows are filled: best_fit or concatenate.")
    overflow: Overflow = _setting("split", "For a document longer than a row: split, truncate or drop.")
    cut_answers: bool = _setting(False, "Cut a long chat anywhere, and not only after an answer.")
    across_documents: bool = _setting(False, "Let the documents of a row see each other.")
    pose: bool = _setting(False, "Spread the positions of shorter rows over max_length (PoSE).")

    lora_rank: int = _setting(0, "The rank of LoRA; 0 trains every weight.")
    lora_alpha: float | None = _setting(None, "Default: twice the rank.")
    lora_targets: list[str] | None = _setting(
        None, "Layers to adapt. Default: all linear layers and experts, but not the head."
    )
    lora_also_train: list[str] | None = _setting(None, "What to train in full beside LoRA: norms, embeddings.")
    load_in_4bit: bool = _setting(False, "Train LoRA on weights in 4 bits (QLoRA), and merge it into the plain ones.")

    resume: bool = _setting(False, "Go on with the run in output_dir, from its last whole checkpoint.")

    window_params: dict | None = _setting(None, "For a window stage: arguments of window_layers, such as {keep: 0.25}.")

    def __post_init__(self) -> None:
        if (self.model is None) == (self.architecture is None):
            raise InputError("Give either a model to start from, or the architecture of a new one.")
        if self.architecture is not None and self.tokenizer is None:
            raise InputError("A new architecture needs a tokenizer.")
        if not self.data:
            raise InputError("Give the data to train on.")
        if not self.lora_rank and (self.lora_alpha or self.lora_targets or self.lora_also_train):
            raise InputError("lora_alpha, lora_targets and lora_also_train need a lora_rank.")
        if self.load_in_4bit and not self.lora_rank:
            raise InputError("Weights in 4 bits cannot be trained themselves, so load_in_4bit needs a lora_rank.")
        check_sizes(vars(self) | (self.architecture or {}) | (self.method_params or {}))
        for name, least in {"max_length": 2, "row_length": 2, "eval_documents": 0, "lora_rank": 0}.items():
            if (value := getattr(self, name)) is not None and value < least:
                raise InputError(f"{name} must be at least {least}, not {value}.")


@dataclass(frozen=True)
class Stage:
    recipe: Recipe
    arguments: dict[str, Any]  # of LongCtxTrainingArguments
    given: frozenset[str]  # the names of both kinds that the user set
