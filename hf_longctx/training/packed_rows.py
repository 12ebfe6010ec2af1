"""What `Trainer` does to a row as a whole, and must do to each document of a packed one."""

from typing import Any

import torch
from torch import Tensor, nn

from hf_longctx.messages import InputError

_PROBE_TOKENS = 8


def document_lengths(batch: dict[str, Any]) -> Tensor | None:
    """For each token of a packed batch, the length of its document. None if the batch is not packed."""
    positions = batch.get("position_ids")
    if positions is None or batch.get("attention_mask") is not None:
        return None
    starts = torch.diff(positions, prepend=positions[:, :1]) <= 0
    document = starts.flatten().cumsum(0)
    return document.bincount()[document].view(positions.shape)


def add_neftune_noise(embeddings: Tensor, alpha: float, lengths: Tensor | None) -> Tensor:
    """NEFTune (Jain et al., 2023): uniform noise of at most alpha / √(length × width)."""
    _, length, width = embeddings.shape
    tokens = length if lengths is None else lengths[..., None].to(embeddings.device)
    noise = torch.empty_like(embeddings).uniform_(-1, 1) * (alpha / (tokens * width) ** 0.5)
    return embeddings + noise.to(embeddings.dtype)


def check_keeps_documents_apart(model: nn.Module) -> None:
    """Refuse a foreign model whose logits for a document depend on the one before it in the row.

    This takes the gradient of the second document's logits by the first one's embeddings, which is exactly zero in a
    model that keeps them apart.
    """
    table: Any = model.get_input_embeddings()  # type: ignore[operator]
    device, was_training = table.weight.device, model.training
    found: list[Tensor] = []

    def watch(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        found.append(output.detach().requires_grad_())
        return found[-1].clone()  # some models scale it in place

    ids = torch.arange(2 * _PROBE_TOKENS, device=device)[None]
    with table.register_forward_hook(watch), torch.enable_grad():
        try:
            logits = model.eval()(input_ids=ids, position_ids=ids % _PROBE_TOKENS, use_cache=False).logits
        finally:
            model.train(was_training)
        (gradient,) = torch.autograd.grad(logits[:, _PROBE_TOKENS:].float().square().sum(), found[0])
    if gradient[:, :_PROBE_TOKENS].any():
        raise InputError(
            f"{type(model).__name__} lets the documents of a packed row see each other. "
            "Convert it with from_checkpoint if its family is supported, or use a collator that pads."
        )
