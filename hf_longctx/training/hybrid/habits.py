"""Measures how a layer's heads attend, as far as single tokens tell it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hf_longctx.layers.contract import Context
from hf_longctx.layers.mixers.attention import Attention
from hf_longctx.training.hybrid.rows import ADDED_TOKENS

_WATCHED_ROWS = 6  # whose attention matrices are looked at


def least_squares(inputs: Tensor, targets: Tensor, damping: float) -> Tensor:
    """The weight of the linear layer that best gives the targets. Both are (tokens, features)."""
    gram = inputs.T @ inputs
    gram.diagonal().add_(damping * gram.diagonal().mean())
    return torch.linalg.solve(gram, inputs.T @ targets).T


@dataclass
class Habits:
    """How a layer's heads attend, as rows of a projection of its whitened inputs."""

    mean: Tensor  # of those inputs
    constant: Tensor  # (width,) gives 1, and so stands in for a bias
    gates: Tensor  # (heads, width) gives how much more than usual a query looks at other tokens than the first
    salience: Tensor  # (heads, width) gives the logarithm of how much more than usual a key is looked at

    @classmethod
    def of(cls, attention: Attention, inputs: Tensor, context: Context) -> "Habits":
        tokens, watched = inputs.flatten(0, 1), inputs[:_WATCHED_ROWS, 1:-ADDED_TOKENS].flatten(0, 1)
        constant = least_squares(tokens, torch.ones_like(tokens[:, :1]), 1e-3)[0]
        q = attention.heads(attention.q_proj(inputs), attention.q_norm)
        k = attention.heads(attention.k_proj(inputs), attention.k_norm)
        if context.rotation is not None:
            q, k = context.rotation.apply(q), context.rotation.apply(k)
        q = q * context.pattern_of(attention.layer_idx).scale
        looking, looked_at = torch.cat(
            [_looks(*row) for row in zip(q[:_WATCHED_ROWS, :-ADDED_TOKENS], k[:, :-ADDED_TOKENS])], 1
        )
        salience = (looked_at + 0.05).log()
        gates = least_squares(watched, looking / looking.mean(0).clamp(min=1e-6), 0.05)
        salience = least_squares(watched, salience - salience.mean(0), 0.1)
        return cls(tokens.mean(0), constant, 0.7 * gates + 0.3 * constant, salience)

    def centred(self, rows: Tensor) -> Tensor:
        """Rows that give the same outputs less their mean."""
        return rows - (rows @ self.mean)[..., None] * self.constant


def _looks(q: Tensor, k: Tensor) -> Tensor:
    """How much each token but the first looks, and is looked at: (2, tokens, heads). q and k are (tokens, heads, d)."""
    places = torch.arange(len(q), device=q.device)
    distances = places[:, None] - places
    scores = torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(q.shape[1] // k.shape[1], 1))
    shares = scores.masked_fill(distances < 0, -torch.inf).softmax(-1)[:, 1:, 1:]

    far, distances = shares.tril(-2), distances[1:, 1:].clamp(min=0)  # the convolution has the nearest tokens
    totals = far.new_zeros(far.shape[:2]).index_add_(1, distances.flatten(), far.flatten(1))
    usual = (totals / places[1:].flip(0)).cumsum(1).flip(1)  # what a key in that place gets from all later queries
    return torch.stack([shares.sum(2).T, (far.sum(1) / (usual + 1e-9)).T])
