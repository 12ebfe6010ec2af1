"""Passes a state along the pieces of a row, so that the pieces can then run side by side and fill the GPU.

The transition is diagonal: a piece that is entered with h leaves exp(A·ΣΔ)·h + what it leaves when entered with zero.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hf_longctx.ops.gpu.maths import exp, load_number, only, plus, recurrence, scaled, store_number, times, total
from hf_longctx.ops.gpu.memory import Value, launch, load, program

_PIECES, _COLUMNS = 16, 64  # a tile


class Summaries(NamedTuple):
    """Slot 0 holds the first state, and slot i + 1 describes piece i."""

    states: Tensor  # (batch, slots, …): what the piece leaves when entered with zero
    steps: Tensor  # (batch, slots, …): its ΣΔ
    cuts: Tensor  # (batch, slots): not 0 if a document starts in it


def pass_states(states: Tensor, steps: Tensor, cuts: Tensor, A: Tensor) -> None:
    """Turn `states`, (batch, slots, rows, columns), into the state that enters each piece. The others broadcast."""
    batch, slots, rows, columns = states.shape
    if slots > 1:
        summaries = Summaries(states, steps.expand(states.shape), cuts)
        launch(
            _pass,
            (triton.cdiv(columns, _COLUMNS), rows, batch),
            summaries,
            A.expand(rows, columns),
            T=_PIECES,
            D=_COLUMNS,
        )


def empty_summaries(first: Tensor, slots: int, steps: tuple[int, ...]) -> Summaries:
    states = first.new_empty(len(first), slots, *first.shape[1:])
    states[:, 0] = first
    zeros = (first.new_zeros(len(first), slots, *shape, dtype=torch.float32) for shape in (steps, ()))
    return Summaries(states, *zeros)


@triton.jit
def _pass(s: Value, A: Value, T: tl.constexpr, D: tl.constexpr) -> None:
    column, row, b = program(0) * D + tl.arange(0, D)[None, :], program(1), program(2)
    i = tl.arange(0, T)[:, None]
    rate = load_number(A, (row, column))
    carried = only(column < 0, rate)
    for first in range(0, s.states.shape[1], T):
        index = b, first + i, row, column
        decay = only(load(s.cuts, (b, first + i)) == 0, exp(scaled(rate, load(s.steps, index))))
        h = recurrence(decay, plus(load_number(s.states, index), only(i == 0, times(decay, carried))))
        store_number(s.states, index, h)
        carried = total(only(i == T - 1, h), 0)
