"""Treats each document of a packed row by itself, where `Trainer` would treat the row as a whole."""

import torch
from torch import Tensor

from hf_longctx.models.causal_lm import next_labels


def targets_of(batch: dict[str, Tensor]) -> Tensor:
    """Return each token's target: the next label of its own document."""
    boundaries = ("attention_mask", "position_ids", "seq_idx", "cu_seq_lens_q")
    return next_labels(batch["labels"], *(batch.get(name) for name in boundaries))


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
