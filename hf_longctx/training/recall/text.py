"""Supplies the text of the rows: stretches of the user's, and samples of the model's own."""

import itertools
import random
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from transformers import DynamicCache, PreTrainedModel

from hf_longctx.compat import CACHE
from hf_longctx.data.encode import Encoder
from hf_longctx.data.pack import document_lengths
from hf_longctx.messages import InputError, progress
from hf_longctx.training.recall.facts import FactMaker

_OWN_TOKENS, _MOST_OWN_TEXTS, BATCH = 128, 4096, 96
_CHAT_PROMPT = 24  # tokens of the user's text


class Style(NamedTuple):
    """How the model writes its own texts."""

    temperature: float
    top_tokens: int  # among which each is drawn
    begins_with_name: bool  # or else with any two tokens


FACTUAL = Style(0.9, 100, True)  # A name from the vocabulary leads to facts on every subject.
VARIED = Style(1.0, 2000, False)  # These come nearest to all that the model was trained on.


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


def own_count(rows: int) -> int:
    """The texts that recall training writes: one for every two rows of practice."""
    return min(max(rows // 2, 1), _MOST_OWN_TEXTS)


def own_size(teacher_length: int) -> int:
    return min(_OWN_TOKENS, teacher_length // 4)


def own_texts(
    model: PreTrainedModel, encoder: Encoder, texts: Texts, size: int, count: int, seed: int, style: Style = FACTUAL
) -> list[list[int]]:
    """`count` texts in which the model writes `size` tokens.

    A chat model gives a quarter of them as replies to the user's text, and these come with their template.
    """
    rng = random.Random(seed)
    chats = count // 4 if encoder.tokenizer.chat_template else 0
    names, lead = FactMaker(encoder, rng), encoder.prompt("", chat=False) or encoder.end
    if style.begins_with_name:
        prompts = [lead + encoder.plain(f" {names.name()}")[:1] for _ in range(count - chats)]
    else:
        prompts = [lead + _any_tokens(encoder, 2, rng) for _ in range(count - chats)]
    written = [ids[len(lead) :] for ids in _continued(model, encoder, prompts, size, seed, style)]
    if chats:
        head, tail = encoder.frame("", "", chat=True)
        prompts = [head + encoder.run_on(texts.draw(_CHAT_PROMPT, rng)) + tail for _ in range(chats)]
        written += _continued(model, encoder, prompts, size, seed, style)
    return written


def _any_tokens(encoder: Encoder, count: int, rng: random.Random) -> list[int]:
    """Tokens that are not special. Those with low numbers are the common ones, and are drawn more often."""
    special = set(encoder.tokenizer.all_special_ids)
    draws = (int(encoder.size * rng.random() ** 3) for _ in itertools.count())
    return list(itertools.islice((token for token in draws if token not in special), count))


@torch.no_grad()
def _continued(
    model: PreTrainedModel, encoder: Encoder, prompts: list[list[int]], size: int, seed: int, style: Style
) -> list[list[int]]:
    """Sample `size` tokens after each of the prompts, which are equally long. None of them is a special token."""
    generator, found = torch.Generator().manual_seed(seed), list[list[int]]()
    special = [token for token in encoder.tokenizer.all_special_ids if token < model.config.vocab_size]
    for batch in progress(torch.tensor(prompts).split(BATCH), "Writing text", unit="batch", leave=False):
        written, cache = [batch], DynamicCache()
        for _ in range(size):
            output = model(written[-1].to(model.device), logits_to_keep=1, **{CACHE: cache})
            logits = output.logits[:, -1, : encoder.size].float().cpu()
            logits[:, special] = -torch.inf
            best, tokens = logits.topk(min(style.top_tokens, logits.shape[1]))
            drawn = torch.multinomial((best / style.temperature).softmax(1), 1, generator=generator)
            written.append(tokens.gather(1, drawn))
        found += torch.cat(written, 1).tolist()
    return found


def _lengths(documents: Any) -> list[int]:
    if not hasattr(documents, "__len__"):
        raise InputError("Recall training draws from anywhere in its text, so it cannot read a stream.")
    if hasattr(documents, "with_format"):
        return document_lengths(documents).tolist()
    return [len(document["input_ids"]) for document in documents]
