"""What recall training changes: a small matrix for each head's queries and keys, which folds into the weights."""

import torch
from torch import Tensor, nn

from hf_longctx.layers.mixers.attention import Attention
from hf_longctx.layers.mixers.conv import CausalConv
from hf_longctx.layers.norm import Norm

# Adam moves every parameter by about the learning rate. A matrix has a row of them for each feature, and a gain one.
_GAIN_SPEED = 5.0


class Mixing(nn.Module):
    """Turns the queries or the keys of one layer into `norm(x + x · change) · gain`, head by head.

    After a convolution a matrix would not fold, so there only the gain is learnt.
    """

    start: Tensor

    def __init__(self, layer: Attention, heads: int, start: Tensor) -> None:
        """`start`, (d,), is the gain to begin with."""
        super().__init__()
        width, shares_gain = len(start), layer.q_norm is not None  # the heads share their norm's weight
        self.gain = nn.Parameter(start.new_zeros(1 if shares_gain else heads, width))
        self.change = nn.Parameter(start.new_zeros(heads, width, width), requires_grad=layer.conv1d is None)
        self.register_buffer("start", start)

    def matrix(self) -> Tensor:
        """(heads, d, d), which multiplies from the right."""
        return torch.eye(len(self.start), device=self.start.device) + self.change

    def gains(self) -> Tensor:
        return self.start * (_GAIN_SPEED * self.gain).exp()

    def forward(self, x: Tensor, layer: Attention, norm: Norm | None) -> Tensor:
        """(1, length, heads · d) → (1, length, heads, d)."""
        heads = layer.heads(x).float()
        if norm is None:
            return torch.einsum("bthi,hij->bthj", heads, self.matrix() * self.gains()[:, None]).to(x.dtype)
        mixed = torch.einsum("bthi,hij->bthj", heads, self.matrix()).to(x.dtype)
        return (layer.heads(mixed.flatten(2), norm) * self.gains()).to(x.dtype)

    @torch.no_grad()
    def fold(self, projection: nn.Linear, norm: Norm | None, conv: CausalConv | None, channels: slice) -> None:
        """Change the weights so that the layer computes this by itself. `channels` are its own in the convolution."""
        matrix, gains = self.matrix(), self.gains()
        if norm is not None:
            norm.amplify(gains[0])
        elif conv is not None:
            conv.weight[channels] *= gains.reshape(-1, *[1] * (conv.weight.ndim - 1))
            if conv.bias is not None:
                conv.bias[channels] *= gains.flatten()
        else:
            matrix = matrix * gains[:, None]
        for tensor in (projection.weight, projection.bias):
            if tensor is not None:
                # (heads, d, inputs). With a gated output, each head's rows for the gate follow, and stay as they are.
                rows = tensor.view(len(matrix), len(tensor) // len(matrix), -1)[:, : matrix.shape[1]]
                rows.copy_(matrix.mT @ rows.float())


def unmixed(layer: Attention, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """The teacher's queries and keys, in the shape that a `LayerMixing` gives the student's."""
    return layer.heads(q, layer.q_norm), layer.heads(k, layer.k_norm)


class LayerMixing(nn.Module):
    """The mixing of one attention layer's queries, and that of its keys."""

    def __init__(self, layer: Attention, start: Tensor) -> None:
        super().__init__()
        self.q = Mixing(layer, layer.query_heads, start)
        self.k = Mixing(layer, layer.key_heads, start)

    def forward(self, layer: Attention, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        return self.q(q, layer, layer.q_norm), self.k(k, layer, layer.k_norm)

    def learnt(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    def fold(self, layer: Attention) -> None:
        queries, keys = layer.query_heads * layer.head_dim, layer.k_proj.out_features
        self.q.fold(layer.q_proj, layer.q_norm, layer.conv1d, slice(0, queries))
        self.k.fold(layer.k_proj, layer.k_norm, layer.conv1d, slice(queries, queries + keys))
