"""Starts each student from its attention's weights and habits."""

import math
from collections.abc import Collection, Sequence
from typing import cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, get_linear_schedule_with_warmup

from hf_longctx.layers.contract import Context
from hf_longctx.layers.mixers.attention import Attention
from hf_longctx.layers.mixers.delta import GatedDeltaNet
from hf_longctx.layers.mixers.mamba2 import Mamba2Spec
from hf_longctx.messages import progress
from hf_longctx.models.config import BackboneConfig
from hf_longctx.models.decoder import evaluating
from hf_longctx.training.hybrid.habits import Habits, least_squares
from hf_longctx.training.hybrid.losses import Lesson, read_as_teacher
from hf_longctx.training.hybrid.muon import Muon
from hf_longctx.training.hybrid.rows import embed
from hf_longctx.training.hybrid.students import Student, input_projections, output_projection
from hf_longctx.training.hybrid.tied import FEATURES, TiedMamba
from hf_longctx.training.recall.practice import Row

# Heads take these half-lives in turn, in tokens. Mamba-2 has two heads for each of attention's.
_MAMBA_HALF_LIVES, _DELTA_HALF_LIVES = (1.5, 12.0), (1.5, 24.0, 0.3, 6.0, 100.0, 0.5)
_VALUE_SIZE, _KEY_SIZE = 0.5, 0.3  # SiLU is nearly linear at these sizes
_SILU_GIVES_ONE, _SILU_IS_LEAST = 1.28, -1.28
_FIRST_MIX = 0.25  # An untrained average is a poor guess at what attention gives, so it counts little.
_REHEARSAL_RATE, _WARMUP = 0.025, 4


def start_students(
    model: PreTrainedModel, config: BackboneConfig, layers: Collection[int], rows: Sequence[Row], rehearsals: int
) -> dict[int, Student]:
    """Start a student for each of the layers, as `config` describes it, on rows of one length.

    Mamba-2 learns from them for `rehearsals` steps. The other kinds are solved in closed form.
    """
    students = {}
    with evaluating(model), progress(None, "Starting the new mixers", total=len(layers), leave=False) as bar:
        _, one_row = embed(model, rows[:1])

        def start(lesson: Lesson) -> None:
            with torch.autocast(model.device.type, enabled=False):
                student = _start(lesson, model.config, config)
                if isinstance(student.mixer, TiedMamba):
                    _rehearse(student, lesson, one_row, rehearsals)
                else:
                    _solve_output(student, lesson)
            students[lesson.attention.layer_idx] = student
            bar.update()

        read_as_teacher(model, rows, layers, start)
    return students


def _start(lesson: Lesson, decoder: BackboneConfig, config: BackboneConfig) -> Student:
    index, hidden = lesson.attention.layer_idx, lesson.hidden.float()
    whitening, colouring = _whitening(hidden.flatten(0, 1))
    attention = cast(Attention, decoder.layer(index).mixer.build()).to(hidden.device)
    attention.load_state_dict(lesson.attention.state_dict())
    for projection in input_projections(attention):
        projection.weight.copy_(projection.weight @ colouring)

    spec = config.layer(index).mixer
    mixer = TiedMamba(spec, attention) if isinstance(spec, Mamba2Spec) else cast(nn.Module, spec.build())
    mixer.to(hidden.device)
    if isinstance(mixer, TiedMamba):
        _start_mamba(mixer, attention, Habits.of(attention, hidden @ whitening, lesson.context), lesson)
    elif isinstance(mixer, GatedDeltaNet):
        _start_deltanet(mixer, attention, Habits.of(attention, hidden @ whitening, lesson.context))
    else:  # it has a window
        mixer.load_state_dict(attention.state_dict())
    return Student(mixer, whitening, config)


def _whitening(inputs: Tensor) -> tuple[Tensor, Tensor]:
    """The symmetric matrix that gives the inputs a size of 1 in every direction, and its inverse."""
    sizes, directions = torch.linalg.eigh(inputs.T @ inputs / len(inputs))
    sizes = sizes.clamp(min=0) + 0.01 * max(sizes.median(), 0.01 * sizes.mean())  # an unused direction stays small
    return directions * sizes.rsqrt() @ directions.T, directions * sizes.sqrt() @ directions.T


def _start_mamba(mixer: TiedMamba, attention: Attention, habits: Habits, lesson: Lesson) -> None:
    """x comes from the values, z from the gates, Δ from the salience, and B and C from the keys and the queries."""
    values = habits.centred(attention.v_proj.weight)
    value_size = values.square().sum(1).mean().sqrt().clamp(min=1e-12)  # since the inputs are white
    mixer.values.weight.copy_(values / value_size)
    mixer.output.weight.copy_(attention.o_proj.weight * value_size)

    slices, heads = mixer.mix.shape
    mixer.gates.copy_(_stretched(habits.gates, slices)[mixer.stands_for])
    mixer.salience.copy_(_stretched(habits.salience, slices)[mixer.stands_for])
    half_lives = [_MAMBA_HALF_LIVES[head // slices % len(_MAMBA_HALF_LIVES)] for head in range(heads)]
    mixer.log_rates.copy_((math.log(2) / torch.tensor(half_lives)).log())
    mixer.taps[:, -1] = 1
    mixer.mix[mixer.stands_for[:-1], range(heads - 1)] = _FIRST_MIX

    # All heads share B and C. These take the main directions of the scores, in the pairs that RoPE turns slowly.
    q, k, _ = _by_head(attention, habits)
    q, k = (rows.unflatten(1, (2, -1))[:, :, attention.head_dim // 5 :].flatten(0, 2) for rows in (q, k))
    asking, _, matching = torch.linalg.svd(q.T @ k)
    B, C = mixer.matching.chunk(2)
    rank = min(FEATURES - 1, len(matching))
    B[1 : 1 + rank], C[1 : 1 + rank] = _KEY_SIZE * matching[:rank], _KEY_SIZE * asking.T[:rank]
    mixer.matching_taps[:FEATURES] = 1  # C's begin at zero, so a feature counts only once it has proved useful
    mixer.matching_offsets[::FEATURES] = _SILU_GIVES_ONE  # the first features give a plain average

    # The last head gives 1. It remembers nothing, and its gate lies where SiLU is flat.
    mixer.gates[-1] = _SILU_IS_LEAST * habits.constant
    mixer.skips[-1] = 1 / nn.functional.silu(torch.tensor(_SILU_IS_LEAST))
    mixer.salience[-1], mixer.log_rates[-1], mixer.taps[-1], mixer.offsets[-1] = 0, -20, 0, 1
    weights = lesson.weights / lesson.weights.sum()
    mixer.output_size.copy_((weights * lesson.output.square()).sum((0, 1)).mean().sqrt().clamp(min=1e-12))
    mixer.steady.copy_((weights * lesson.output).sum((0, 1)) / mixer.output_size)


def _start_deltanet(mixer: GatedDeltaNet, attention: Attention, habits: Habits) -> None:
    """Each head keeps its queries, keys and values. z comes from the gates, and β from the salience."""
    q, k, v = (_VALUE_SIZE * _unit(rows) for rows in _by_head(attention, habits))
    q[:, 0] = k[:, 0] = _VALUE_SIZE * attention.head_dim**0.5 * habits.constant  # this feature gives a plain average
    mixer.in_proj_qkv.weight.copy_(torch.cat([q, k, v]).flatten(0, 1))
    mixer.in_proj_z.weight.copy_(_stretched(habits.gates, mixer.sizes[2]))
    mixer.in_proj_b.weight.copy_(habits.salience - habits.constant)
    mixer.in_proj_a.weight.copy_(habits.salience)

    half_lives = [_DELTA_HALF_LIVES[head % len(_DELTA_HALF_LIVES)] for head in range(mixer.heads)]
    rates = math.log(2) / torch.tensor(half_lives)
    steps = 0.7 * (1 - (-rates).exp()).sqrt()  # slow and quick heads then give outputs of a like size
    mixer.dt_bias.copy_(steps.expm1().log())
    mixer.A_log.copy_((rates / steps).log())
    mixer.conv1d.weight.zero_()[:, 0, -1] = 1  # passes each token on as it is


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
    projection.weight.copy_(least_squares(weights * features / sizes, weights * targets, 0.03) / sizes)


@torch.enable_grad()
def _rehearse(student: Student, lesson: Lesson, one_row: Context, steps: int) -> None:
    """Train all but the student's matrices on the lesson, a row at a time.

    Such a step costs less than a pass through one of the teacher's layers, so it pays to go over the rows again.
    """
    mixer, hidden = cast(TiedMamba, student.mixer), lesson.hidden.float() @ student.whitening
    matrices = [mixer.values.weight, mixer.output.weight]
    for matrix in matrices:
        matrix.requires_grad_(False)
    optimizer = Muon(mixer, _REHEARSAL_RATE)
    schedule = get_linear_schedule_with_warmup(optimizer, _WARMUP, steps)
    for step in range(steps):
        row = [step % len(hidden)]
        Lesson(lesson.attention, one_row, hidden[row], lesson.output[row], lesson.weights[row]).error(mixer).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    for matrix in matrices:
        matrix.requires_grad_(True)
