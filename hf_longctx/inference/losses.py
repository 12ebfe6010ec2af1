"""Computes each token's loss under any causal language model without full logits, and sums them by position."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import TypedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm.auto import tqdm
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from hf_longctx.messages import InputError
from hf_longctx.models.config import BackboneConfig
from hf_longctx.models.stock.config import StockConfig
from hf_longctx.ops.logprobs import AS_IT_IS, IGNORE, Finish, token_logprobs

Document = Mapping[str, Sequence[int]]  # input_ids, and perhaps labels
_GUESSES = 256  # tokens whose logits are held at a time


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
    with evaluating(model):
        hidden, head = _last_states(model, document)
        vocabulary = model.config.get_text_config().vocab_size
        return (-token_logprobs(hidden, head, _targets(document), vocabulary, _finish(model))).tolist()


def token_guesses(model: PreTrainedModel, document: Document) -> list[tuple[float, bool]]:
    """Return each label's loss and whether it was the model's first choice, from one pass."""
    with evaluating(model):
        hidden, head = _last_states(model, document)
        targets = _targets(document).to(hidden.device)
        guesses: list[tuple[float, bool]] = []
        for index in (targets != IGNORE).nonzero()[:, 0].split(_GUESSES):
            logits = _finish(model)(head(hidden[index]).float())
            wanted = targets[index].to(logits.device)
            losses = F.cross_entropy(logits, wanted, reduction="none")
            guesses += zip(losses.tolist(), (logits.argmax(1) == wanted).tolist())
        return guesses


def _last_states(model: PreTrainedModel, document: Document) -> tuple[Tensor, nn.Module]:
    """Return the states that predict every token but the first, and the module that turns them into logits."""
    ids, head = torch.tensor([document["input_ids"]], device=model.device), model.get_output_embeddings()
    taken: list[Tensor] = []

    def take(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        taken.append(inputs[0])
        return inputs[0][:, -1:]

    with head.register_forward_pre_hook(take), _layer_bar(model):
        model(input_ids=ids, use_cache=False)
    if not taken or taken[0].shape[1] < ids.shape[1]:
        raise InputError(f"{type(model).__name__} does not pass every position through its output embeddings.")
    head = head if isinstance(model.config, BackboneConfig | StockConfig) else _ModelsOwnHead(model, ids[:, :1])
    return taken[0][0, -ids.shape[1] : -1], head  # a tuned prompt comes before the tokens


def _finish(model: PreTrainedModel) -> Finish:
    return model.finish if isinstance(model.config, StockConfig) else AS_IT_IS


class _ModelsOwnHead(nn.Module):
    """Turns states into logits, scaled or capped as the model does: it runs one token, and swaps the head's input."""

    def __init__(self, model: PreTrainedModel, token: Tensor) -> None:
        super().__init__()
        self.model, self.token = model, token

    def forward(self, states: Tensor) -> Tensor:
        with self.model.get_output_embeddings().register_forward_pre_hook(lambda *_: states[None]):
            return self.model(input_ids=self.token, use_cache=False).logits[0]


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    training = [module for module in model.modules() if module.training]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module in training:
            module.training = True


@contextlib.contextmanager
def _layer_bar(model: nn.Module) -> Iterator[None]:
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    with tqdm(total=len(layers), unit="layer", leave=False, delay=5) as bar, contextlib.ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(lambda *_: bar.update() and None))
        yield


def _targets(document: Document) -> Tensor:
    return torch.tensor(document.get("labels", document["input_ids"])[1:], dtype=torch.long)
