"""Treats each document of a packed row by itself, where `Trainer` would treat the row as a whole."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_longctx.inference.losses import evaluating
from hf_longctx.messages import InputError

_PROBE_TOKENS = 8


def document_lengths(batch: dict[str, Tensor]) -> Tensor | None:
    """Return the length of each token's document, or None if the batch is not packed."""
    positions = batch.get("position_ids")
    if positions is None or batch.get("attention_mask") is not None:
        return None
    starts = torch.diff(positions, prepend=positions[:, :1]) <= 0
    document = starts.flatten().cumsum(0)
    return document.bincount()[document].view(positions.shape)


def add_neftune_noise(embeddings: Tensor, alpha: float, lengths: Tensor | None) -> Tensor:
    """Add NEFTune's noise (Jain et al., 2023), which is uniform and at most alpha / √(length × width)."""
    _, length, width = embeddings.shape
    tokens = length if lengths is None else lengths[..., None].to(embeddings.device)
    noise = torch.empty_like(embeddings).uniform_(-1, 1) * (alpha / (tokens * width) ** 0.5)
    return embeddings + noise.to(embeddings.dtype)


def check_keeps_documents_apart(model: PreTrainedModel) -> None:
    """Refuse a foreign model whose logits for a document depend on the one before it in the row.

    This takes the gradient of the second document's logits by the first one's embeddings, which is exactly zero in a
    model that keeps them apart.
    """
    table, found = model.get_input_embeddings(), list[Tensor]()

    def watch(_: object, __: object, output: Tensor) -> Tensor:
        found.append(output.detach().requires_grad_())
        return found[-1].clone()  # some models scale it in place

    ids = torch.arange(2 * _PROBE_TOKENS, device=table.weight.device)[None]
    with table.register_forward_hook(watch), evaluating(model), torch.enable_grad():
        logits = model(input_ids=ids, position_ids=ids % _PROBE_TOKENS, use_cache=False).logits
        (gradient,) = torch.autograd.grad(logits[:, _PROBE_TOKENS:].float().square().sum(), found[0])
    if gradient[:, :_PROBE_TOKENS].any():
        raise InputError(
            f"{type(model).__name__} lets the documents of a packed row see each other. "
            "Convert it with from_checkpoint if its family is supported, or use a collator that pads."
        )
