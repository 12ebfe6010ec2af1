"""Each token's loss under any causal language model, without full logits, and their sums by position."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm.auto import tqdm
from transformers.modeling_layers import GradientCheckpointingLayer

from hf_longctx.messages import InputError
from hf_longctx.models.config import BackboneConfig
from hf_longctx.ops.logprobs import IGNORE, token_logprobs

Document = Mapping[str, Any]  # input_ids, and perhaps labels
_GUESSES = 256  # tokens whose logits are held at a time


class PositionLosses:
    """Indexed by the position of the predicted token, so position 0 is empty."""

    def __init__(self) -> None:
        self.total, self.count = torch.zeros(0, dtype=torch.float64), torch.zeros(0, dtype=torch.long)

    def __len__(self) -> int:
        return len(self.count)

    def add(self, document: Document, losses: Sequence[float]) -> None:
        end = len(losses) + 1
        self.total, self.count = (F.pad(t, (0, max(end - len(t), 0))) for t in (self.total, self.count))
        self.total[1:end] += torch.tensor(losses, dtype=torch.float64)
        self.count[1:end] += _targets(document) != IGNORE

    def tokens(self, begin: int = 0, end: int | None = None) -> int:
        return int(self.count[begin:end].sum())

    def perplexity(self, begin: int = 0, end: int | None = None) -> float:
        return float((self.total[begin:end].sum() / self.count[begin:end].sum()).exp())

    def ranges(self, most: int) -> list[dict[str, float]]:
        """At most `most` ranges of positions, each a power of two wide."""
        width = max(2, 1 << (-(-len(self) // most) - 1).bit_length())
        spans = [(begin, min(begin + width, len(self))) for begin in range(0, len(self), width)]
        return [
            {"begin": begin, "end": end, "tokens": tokens, "perplexity": self.perplexity(begin, end)}
            for begin, end in spans
            if (tokens := self.tokens(begin, end))
        ]


def position_losses(model: Any, documents: Sequence[Document]) -> PositionLosses:
    losses = PositionLosses()
    for document in documents:
        losses.add(document, token_losses(model, document))
    return losses


def token_losses(model: Any, document: Document) -> list[float]:
    """Of every token but the first, from one pass. A token that is no label has 0."""
    with evaluating(model):
        hidden, head = _last_states(model, document)
        return (-token_logprobs(hidden, head, _targets(document), model.config.get_text_config().vocab_size)).tolist()


def token_guesses(model: Any, document: Document) -> list[tuple[float, bool]]:
    """For each label in order, its loss and whether it was the model's first choice, from one pass."""
    with evaluating(model):
        hidden, head = _last_states(model, document)
        targets = _targets(document).to(hidden.device)
        guesses: list[tuple[float, bool]] = []
        for index in (targets != IGNORE).nonzero()[:, 0].split(_GUESSES):
            logits = head(hidden[index]).float()
            wanted = targets[index].to(logits.device)
            losses = F.cross_entropy(logits, wanted, reduction="none")
            guesses += zip(losses.tolist(), (logits.argmax(1) == wanted).tolist())
        return guesses


def _last_states(model: Any, document: Document) -> tuple[Tensor, nn.Module]:
    """The states that predict every token but the first, and the module that turns them into logits."""
    ids, head = torch.tensor([document["input_ids"]], device=model.device), model.get_output_embeddings()
    taken: list[Tensor] = []

    def take(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        taken.append(inputs[0])
        return inputs[0][:, -1:]

    with head.register_forward_pre_hook(take), _layer_bar(model):
        model(input_ids=ids, use_cache=False)
    if not taken or taken[0].shape[1] < ids.shape[1]:
        raise InputError(f"{type(model).__name__} does not pass every position through its output embeddings.")
    finish = head if isinstance(model.config, BackboneConfig) else _ModelsOwnHead(model, ids[:, :1])
    return taken[0][0, -ids.shape[1] : -1], finish  # a tuned prompt comes before the tokens


class _ModelsOwnHead(nn.Module):
    """Some models scale or cap their logits. So the model is run on one token, and its head is given other states."""

    def __init__(self, model: Any, token: Tensor) -> None:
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
