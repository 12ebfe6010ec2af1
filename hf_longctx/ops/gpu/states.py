"""Passes a state along the spans of a row, so that the spans can then run side by side and fill the GPU.

The transition is diagonal: a span that is entered with h leaves through·h + what it leaves when entered with zero.
"""

import triton
import triton.language as tl
from torch import Tensor

from hf_longctx.ops.gpu.launch import count, launch
from hf_longctx.ops.gpu.maths import load_number, only, plus, store_number, times
from hf_longctx.ops.gpu.memory import Value, program, size

_COLUMNS = 256


def pass_states(states: Tensor, through: Tensor, first: Tensor | None) -> None:
    """Turn what each span leaves when entered with zero into what it does leave, in place.

    `states` is (batch, spans, rows, …), and `through` is like it or (batch, spans, rows). `first` enters the row.
    """
    states = states.flatten(3)
    batch, spans, rows, columns = states.shape
    if spans > 0:
        through = through.view(batch, spans, rows, -1).expand(states.shape)
        first = None if first is None else first.reshape(batch, rows, columns)
        launch(_pass, (count(columns, _COLUMNS), rows, batch), states, through, first, D=_COLUMNS, num_warps=2)


@triton.jit
def entering(first: Value, states: Value, b: Value, span: Value, place: Value) -> Value:
    """The number that enters a span: what the span before it left, or `first`."""
    h = load_number(states, (b, span - 1) + place, span > 0)
    if first is not None:
        h = plus(h, only(span == 0, load_number(first, (b,) + place)))
    return h


@triton.jit
def _pass(states: Value, through: Value, first: Value, D: tl.constexpr) -> None:
    column, row, b = program(0) * D + tl.arange(0, D), program(1), program(2)
    h = entering(first, states, b, b * 0, (row, column))
    for span in tl.range(size(states, 1), num_stages=8):  # the loads run ahead of the chain of products
        here = b, span, row, column
        h = plus(times(load_number(through, here), h), load_number(states, here))
        store_number(states, here, h)
