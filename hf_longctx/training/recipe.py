"""The settings of `hf-longctx train`, other than transformers' training arguments."""

from dataclasses import dataclass, field
from typing import Any, Literal

from hf_longctx.data.best_fit import Overflow
from hf_longctx.messages import InputError


def _setting(default: Any, description: str) -> Any:
    return field(default=default, metadata={"help": description})


@dataclass
class Recipe:
    model: str | None = _setting(None, "The checkpoint to start from: a Hub id or a folder.")
    architecture: dict | None = _setting(None, "Or the config fields of a new model; with `mixers`, a hybrid.")
    tokenizer: str | None = _setting(None, "A Hub id or a folder. Default: the model's.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = _setting(
        "auto", "Of the weights. Default: the checkpoint's for LoRA on a GPU, else float32."
    )

    max_length: int | None = _setting(None, "The context length to reach. Default: the model's.")
    method: str | None = _setting(None, "How to extend. Default: yarn, if max_length exceeds the model's.")
    method_params: dict | None = _setting(None, "The method's parameters, such as {rope_theta: 500000}.")

    data: list[str] | None = _setting(None, "Text files, JSONL files, folders, or builtin:python.")
    text_field: str = _setting("text", "The field of a JSONL record that holds its text.")
    eval_data: list[str] | None = _setting(None, "Held-out text. Default: the ends of the longest documents.")
    eval_documents: int = _setting(4, "How many documents to measure perplexity on; 0 for none.")

    row_length: int | None = _setting(None, "Tokens per packed row. Default: max_length.")
    overflow: Overflow = _setting("split", "For a document longer than a row: split, truncate or drop.")
    across_documents: bool = _setting(False, "Let the documents of a row see each other.")
    pose: bool = _setting(False, "Spread the positions of shorter rows over max_length (PoSE).")

    lora_rank: int = _setting(0, "The rank of LoRA; 0 trains every weight.")
    lora_alpha: float | None = _setting(None, "Default: twice the rank.")
    lora_targets: list[str] | None = _setting(None, "Layers to adapt. Default: every linear layer but the head.")

    def __post_init__(self) -> None:
        if (self.model is None) == (self.architecture is None):
            raise InputError("Give either a model to start from, or the architecture of a new one.")
        if self.architecture is not None:
            if self.tokenizer is None:
                raise InputError("A new architecture needs a tokenizer.")
            if self.lora_rank or self.method or self.method_params:
                raise InputError("lora_rank and method adapt a trained model. A new architecture takes neither.")
        if not self.data:
            raise InputError("Give the data to train on.")
        if not self.lora_rank and (self.lora_alpha or self.lora_targets):
            raise InputError("lora_alpha and lora_targets need a lora_rank.")
        for name, least in {"max_length": 2, "row_length": 2, "eval_documents": 0, "lora_rank": 0}.items():
            if (value := getattr(self, name)) is not None and value < least:
                raise InputError(f"{name} must be at least {least}, not {value}.")
