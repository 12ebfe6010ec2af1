"""Computes each token's loss under any causal language model without full logits, and sums them by position."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import TypedDict

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from hf_longctx.messages import progress
from hf_longctx.models.decoder import Decoder, evaluating
from hf_longctx.ops.logprobs import IGNORE

Document = Mapping[str, Sequence[int]]  # input_ids, and perhaps labels


class Span(TypedDict):
    begin: int
    end: int
    tokens: int
    perplexity: float


class PositionLosses:
    """Sums losses by the position of the predicted token. Nothing predicts position 0, so it stays empty."""

    def __init__(self) -> None:
        self.total, self.count = torch.zeros(0, dtype=torch.float64), torch.zeros(0, dtype=torch.long)

    def add(self, document: Document, losses: Sequence[float]) -> None:
        end = len(losses) + 1
        self.total, self.count = (F.pad(t, (0, max(end - len(t), 0))) for t in (self.total, self.count))
        self.total[1:end] += torch.tensor(losses, dtype=torch.float64)
        self.count[1:end] += _targets(document) != IGNORE

    def tokens(self, begin: int = 0, end: int | None = None) -> int:
        return int(self.count[begin:end].sum())

    def perplexity(self, begin: int = 0, end: int | None = None) -> float:
        return float((self.total[begin:end].sum() / self.count[begin:end].sum()).exp())

    def spans(self, most: int) -> list[Span]:
        """Split the positions into at most `most` spans, whose width is a power of two. Leave out the empty ones."""
        length = len(self.count)
        width = max(2, 1 << ((length - 1) // most).bit_length())
        bounds = [(begin, min(begin + width, length)) for begin in range(0, length, width)]
        spans = [Span(begin=b, end=e, tokens=self.tokens(b, e), perplexity=self.perplexity(b, e)) for b, e in bounds]
        return [span for span in spans if span["tokens"]]


def position_losses(model: PreTrainedModel, documents: Sequence[Document]) -> PositionLosses:
    losses = PositionLosses()
    for document in documents:
        losses.add(document, token_losses(model, document))
    return losses


def token_losses(model: PreTrainedModel, document: Document) -> list[float]:
    """Return the loss of every token but the first, from one pass. A token that is no label gets 0."""
    decoder, ids = Decoder(model), torch.tensor([document["input_ids"]], device=model.device)
    with evaluating(model):
        with _layer_bar(decoder):
            hidden = decoder.hidden({"input_ids": ids})[0, :-1]
        return (-decoder.logprobs(hidden, _targets(document))).tolist()


@contextlib.contextmanager
def _layer_bar(decoder: Decoder) -> Iterator[None]:
    layers = decoder.layers()
    with progress(total=len(layers), unit="layer", leave=False, delay=5) as bar, contextlib.ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(lambda *_: bar.update() and None))
        yield


def _targets(document: Document) -> Tensor:
    return torch.tensor(document.get("labels", document["input_ids"])[1:], dtype=torch.long)
