"""Starts each student from its attention's weights and habits. All of this is solved in closed form."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_longctx.layers.contract import Context
from hf_longctx.layers.mixers.attention import Attention
from hf_longctx.layers.mixers.delta import GatedDeltaNet
from hf_longctx.layers.mixers.mamba2 import Mamba2
from hf_longctx.messages import progress
from hf_longctx.models.config import BackboneConfig
from hf_longctx.models.decoder import evaluating
from hf_longctx.training.hybrid.losses import Lesson, read_as_teacher
from hf_longctx.training.hybrid.rows import ADDED_TOKENS
from hf_longctx.training.hybrid.students import Student, input_projections, output_projection
from hf_longctx.training.recall.practice import Row

# Heads that share their values take these half-lives in turn, in tokens, and the output projection mixes them.
_HALF_LIVES = (1.5, 24.0, 0.3, 6.0, 100.0, 0.5)
_VALUE_SIZE, _KEY_SIZE = 0.5, 0.3  # SiLU is nearly linear at these sizes
_SILU_GIVES_ONE = 1.28
_WATCHED_ROWS = 6  # whose attention matrices are looked at


def start_students(
    model: PreTrainedModel, config: BackboneConfig, layers: Collection[int], rows: Sequence[Row]
) -> dict[int, Student]:
    """Start a student for each of the layers, as `config` describes it, on rows of one length."""
    students = {}
    with evaluating(model), progress(None, "Starting the new mixers", total=len(layers), leave=False) as bar:

        def start(lesson: Lesson) -> None:
            with torch.autocast(model.device.type, enabled=False):
                students[lesson.attention.layer_idx] = _start(lesson, model.config, config)
            bar.update()

        read_as_teacher(model, rows, layers, start)
    return students


def _start(lesson: Lesson, decoder: BackboneConfig, config: BackboneConfig) -> Student:
    index, hidden = lesson.attention.layer_idx, lesson.hidden.float()
    whitening, colouring = _whitening(hidden.flatten(0, 1))
    attention, mixer = (cast(nn.Module, own.layer(index).mixer.build()).to(hidden.device) for own in (decoder, config))
    assert isinstance(attention, Attention)
    attention.load_state_dict(lesson.attention.state_dict())
    for projection in input_projections(attention):
        projection.weight.copy_(projection.weight @ colouring)

    if isinstance(mixer, Mamba2):
        _start_mamba(mixer, attention, Habits.of(attention, hidden @ whitening, lesson.context))
    elif isinstance(mixer, GatedDeltaNet):
        _start_deltanet(mixer, attention, Habits.of(attention, hidden @ whitening, lesson.context))
    else:  # it has a window
        mixer.load_state_dict(attention.state_dict())
    student = Student(mixer, whitening, config)
    _solve_output(student, lesson)
    return student


def _whitening(inputs: Tensor) -> tuple[Tensor, Tensor]:
    """The symmetric matrix that gives the inputs a size of 1 in every direction, and its inverse."""
    sizes, directions = torch.linalg.eigh(inputs.T @ inputs / len(inputs))
    sizes = sizes.clamp(min=0) + 0.01 * max(sizes.median(), 0.01 * sizes.mean())  # an unused direction stays small
    return directions * sizes.rsqrt() @ directions.T, directions * sizes.sqrt() @ directions.T


def _least_squares(inputs: Tensor, targets: Tensor, damping: float) -> Tensor:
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
        constant = _least_squares(tokens, torch.ones_like(tokens[:, :1]), 1e-3)[0]
        q = attention.heads(attention.q_proj(inputs), attention.q_norm)
        k = attention.heads(attention.k_proj(inputs), attention.k_norm)
        if context.rotation is not None:
            q, k = context.rotation.apply(q), context.rotation.apply(k)
        q = q * context.pattern_of(attention.layer_idx).scale
        looking, looked_at = torch.cat(
            [_looks(*row) for row in zip(q[:_WATCHED_ROWS, :-ADDED_TOKENS], k[:, :-ADDED_TOKENS])], 1
        )
        salience = (looked_at + 0.05).log()
        gates = _least_squares(watched, looking / looking.mean(0).clamp(min=1e-6), 0.05)
        salience = _least_squares(watched, salience - salience.mean(0), 0.1)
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


def _start_mamba(mixer: Mamba2, attention: Attention, habits: Habits) -> None:
    """x comes from the values, z from the gates, Δ from the salience, and B and C from the keys and the queries."""
    channels, size, _ = mixer.conv_sizes
    q, k, v = _by_head(attention, habits)
    x = _VALUE_SIZE * _stretched(_unit(v).flatten(0, 1).unflatten(0, (-1, channels // mixer.heads)), mixer.heads)
    z = _stretched(habits.gates, channels)

    # All heads share B and C. These take the main directions of the scores, in the pairs that RoPE turns slowly.
    q, k = (rows.unflatten(1, (2, -1))[:, :, attention.head_dim // 4 :].flatten(0, 2) for rows in (q, k))
    asking, _, matching = torch.linalg.svd(q.T @ k)
    B, C = torch.zeros(2, size, q.shape[1], device=q.device)
    rank = min(size - 1, len(matching))
    B[1 : 1 + rank], C[1 : 1 + rank] = _KEY_SIZE * matching[:rank], _KEY_SIZE * asking.T[:rank]

    rows = [z, x.flatten(0, 1), B, C, _stretched(habits.salience, mixer.heads)]
    mixer.in_proj.weight.copy_(torch.cat(rows))
    _start_memory(mixer)
    bias = cast(Tensor, mixer.conv1d.bias).zero_()
    bias[channels::size] = _SILU_GIVES_ONE  # B's and C's first features give a plain average
    mixer.D.zero_()


def _start_deltanet(mixer: GatedDeltaNet, attention: Attention, habits: Habits) -> None:
    """Each head keeps its queries, keys and values. z comes from the gates, and β from the salience."""
    q, k, v = (_VALUE_SIZE * _unit(rows) for rows in _by_head(attention, habits))
    q[:, 0] = k[:, 0] = _VALUE_SIZE * attention.head_dim**0.5 * habits.constant  # this feature gives a plain average
    mixer.in_proj_qkv.weight.copy_(torch.cat([q, k, v]).flatten(0, 1))
    mixer.in_proj_z.weight.copy_(_stretched(habits.gates, mixer.sizes[2]))
    mixer.in_proj_b.weight.copy_(habits.salience - habits.constant)
    mixer.in_proj_a.weight.copy_(habits.salience)
    _start_memory(mixer)


def _start_memory(mixer: Mamba2 | GatedDeltaNet) -> None:
    """Give the heads their half-lives, and let the convolution pass each token on as it is."""
    rates = mixer.A_log.new_tensor([math.log(2) / _HALF_LIVES[head % len(_HALF_LIVES)] for head in range(mixer.heads)])
    steps = 0.7 * (1 - (-rates).exp()).sqrt()  # slow and quick heads then give outputs of a like size
    mixer.dt_bias.copy_(steps.expm1().log())
    mixer.A_log.copy_((rates / steps).log())
    mixer.conv1d.weight.zero_()[:, 0, -1] = 1
    if isinstance(mixer, Mamba2):  # the heads with the last of the half-lives read the token before
        taps = mixer.conv1d.weight[: mixer.conv_sizes[0]].view(mixer.heads, -1, mixer.conv1d.weight.shape[2])
        late = taps[len(_HALF_LIVES) - 1 :: len(_HALF_LIVES)]
        late.copy_(late.roll(-1, 2))


def _by_head(attention: Attention, habits: Habits) -> list[Tensor]:
    """The centred rows that give each head's queries, keys and values, (heads, d, width)."""
    parts = [part.weight.unflatten(0, (-1, attention.head_dim)) for part in input_projections(attention)]
    return [habits.centred(_stretched(rows, attention.query_heads)) for rows in parts]


def _stretched(rows: Tensor, count: int) -> Tensor:
    """`count` of the rows, in their order, with each repeated about as often."""
    return rows[torch.arange(count) * len(rows) // count]


def _unit(rows: Tensor) -> Tensor:
    return nn.functional.normalize(rows, dim=-1)


def _solve_output(student: Student, lesson: Lesson) -> None:
    """Give the student the output projection that brings it nearest to its teacher."""
    projection = output_projection(student.mixer)
    taken: list[Tensor] = []
    with projection.register_forward_pre_hook(lambda _, inputs: taken.append(inputs[0])):
        student(lesson.hidden, lesson.context, {})
    features, weights = taken[0].flatten(0, 1), lesson.weights.flatten(0, 1).sqrt()
    sizes = features.square().mean(0).sqrt().clamp(min=1e-6)
    targets = lesson.output.flatten(0, 1) - (0 if projection.bias is None else projection.bias)
    projection.weight.copy_(_least_squares(weights * features / sizes, weights * targets, 0.03) / sizes)
