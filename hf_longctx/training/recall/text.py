"""Supplies the text of the rows: stretches of the user's, and samples of the model's own."""

import random
from collections.abc import Sequence
from typing import Any

import torch
from transformers import DynamicCache

from hf_longctx.data.encode import Encoder
from hf_longctx.data.pack import document_lengths
from hf_longctx.messages import InputError
from hf_longctx.models.causal_lm import CausalLM

OWN_TEXTS, _OWN_TOKENS = 16, 512
_TEMPERATURE, _TOP_TOKENS = 0.9, 200


class Texts:
    """Several sets of documents, each with its share of the rows. Within a set, every token is as likely."""

    def __init__(self, parts: Sequence[Any], shares: Sequence[float] | None = None) -> None:
        self.parts, self.shares = parts, shares
        self.lengths = [_lengths(part) for part in parts]
        if not all(sum(lengths) for lengths in self.lengths):
            raise InputError("There is no text to train on.")

    def __len__(self) -> int:
        return sum(map(sum, self.lengths))

    def draw(self, count: int, rng: random.Random) -> list[int]:
        """`count` tokens: a stretch of one document, or several whole ones if they are short."""
        (part,) = rng.choices(range(len(self.parts)), self.shares)
        lengths, tokens = self.lengths[part], list[int]()
        for index in rng.choices(range(len(lengths)), lengths, k=count):
            begin = 0 if tokens else rng.randint(0, max(lengths[index] - count, 0))
            tokens += map(int, self.parts[part][index]["input_ids"][begin : begin + count - len(tokens)])
            if len(tokens) == count:
                break
        return tokens


@torch.no_grad()
def own_texts(
    model: CausalLM, encoder: Encoder, teacher_length: int, seed: int, count: int = OWN_TEXTS
) -> list[list[int]]:
    """Texts that the model writes from nothing. They have no special token, whatever its generation settings are."""
    tokenizer, generator = encoder.tokenizer, torch.Generator().manual_seed(seed)
    start = next((token for token in (tokenizer.bos_token_id, tokenizer.eos_token_id) if token is not None), 0)
    last, cache, written = torch.full((count, 1), start), DynamicCache(), []
    for _ in range(min(_OWN_TOKENS, teacher_length // 4)):
        logits = model(last.to(model.device), past_key_values=cache).logits[:, -1, : encoder.size].float().cpu()
        logits[:, [token for token in tokenizer.all_special_ids if token < logits.shape[1]]] = -torch.inf
        best, tokens = logits.topk(min(_TOP_TOKENS, logits.shape[1]))
        last = tokens.gather(1, torch.multinomial((best / _TEMPERATURE).softmax(1), 1, generator=generator))
        written.append(last)
    return torch.cat(written, 1).tolist()


def _lengths(documents: Any) -> list[int]:
    if not hasattr(documents, "__len__"):
        raise InputError("Recall training draws from anywhere in its text, so it cannot read a stream.")
    if hasattr(documents, "with_format"):
        return document_lengths(documents).tolist()
    return [len(document["input_ids"]) for document in documents]
