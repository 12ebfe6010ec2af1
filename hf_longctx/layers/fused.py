"""Takes a decoding step through half of a layer in one call of a CPU kernel, where nothing would notice.

Each function returns None if the kernel cannot stand in for the modules, which are then called as usual.
"""

import functools
import importlib
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation

from hf_longctx.layers import growing
from hf_longctx.layers.contract import Context, State
from hf_longctx.layers.mixers.attention import Attention, rotations_for, still_visible
from hf_longctx.layers.mlp import MLP
from hf_longctx.layers.norm import Norm
from hf_longctx.ops import linear
from hf_longctx.ops.attention.decode import cpu_spans
from hf_longctx.ops.attention.op import attention
from hf_longctx.ops.attention.reference import Pattern
from hf_longctx.ops.internals import is_plain, own_modules, own_parameters


def attention_half(
    residual: Tensor, norm: Norm, mixer: Any, context: Context, state: State
) -> tuple[Tensor, State] | None:
    """The residual stream with attention's branch added, and the new state."""
    segments = context.segments
    if not is_plain(mixer, Attention) or mixer.gated or mixer.conv1d is not None or mixer.head_dim % 32 or not state:
        return None
    is_usual = context.attention_kernel is attention and context.attend is None and context.split is None
    if not is_usual or context.in_place or segments.starts is not None or segments.lengths is not None:
        return None
    parts = own_modules(mixer)
    linears = [parts.get(name) for name in ("q_proj", "k_proj", "v_proj", "o_proj")]
    given = _parameters(linears, [norm, parts.get("q_norm"), parts.get("k_norm")], state["keys"].dtype)
    if given is None or state["values"].dtype != state["keys"].dtype:
        return None
    pattern = context.pattern_of(mixer.layer_idx)
    keys, values = growing.lengthened(state["keys"], 1), growing.lengthened(state["values"], 1)
    turns = segments.once(("turns", pattern), lambda: _turns(context, pattern))
    spans = cpu_spans(segments, pattern, keys.shape[2])
    residual = _kernels().attention_half(residual, given, turns, spans, pattern.scale, keys, values)
    return residual, {
        "keys": still_visible(keys, segments, pattern),
        "values": still_visible(values, segments, pattern),
    }


def mlp_half(residual: Tensor, branch: Tensor | None, norm: Norm, mlp: Any) -> Tensor | None:
    """The residual stream with the mixer's branch added, if there is one, and then the MLP's."""
    if not is_plain(mlp, MLP) or mlp.inner_multiplier != 1 or mlp.multiplier != 1:
        return None
    parts = own_modules(mlp)
    if not (is_plain(parts.get("activation"), SiLUActivation) or is_plain(parts.get("activation"), nn.SiLU)):
        return None
    given = _parameters([parts.get(name) for name in ("gate_proj", "up_proj", "down_proj")], [norm, None, None])
    return None if given is None else _kernels().mlp_half(residual if branch is None else residual + branch, given)


def _parameters(layers: list[Any], norms: list[Any], dtype: torch.dtype | None = None) -> object:
    """The modules' parameters for the kernel, or None unless all are plain and of one type."""
    matrices = linear.plain_matrices(layers)
    if matrices is None or not all(norm is None or _is_rms(norm) for norm in norms):
        return None
    linears = [(matrix, own_parameters(layer)["bias"]) for matrix, layer in zip(matrices, layers)]
    gains = [(None, 0) if norm is None else (own_parameters(norm)["weight"], norm.eps) for norm in norms]
    dtype = dtype or matrices[0].dtype
    vectors = [bias for _, bias in linears] + [gain for gain, _ in gains]
    if any(matrix.dtype != dtype or matrix.shape[1] % 16 for matrix in matrices):
        return None
    if not all(t is None or (linear.is_readable(t, nn.Parameter) and t.dtype == dtype) for t in vectors):
        return None
    return _kernels().parameters(linears, gains)


def _is_rms(norm: Any) -> bool:
    return is_plain(norm, Norm) and not norm.center and not norm.offset and norm.groups == 1


def _turns(context: Context, pattern: Pattern) -> np.ndarray:
    sets, batch = rotations_for(context, pattern), context.segments.batch
    turns = np.empty((len(sets), 2, batch, 2, 0 if sets[0] is None else sets[0][0].cos.shape[-1]), np.float32)
    for own, rotations in zip(turns, sets):
        for turn, (cos, sin) in zip(own, rotations or ()):
            turn[:, 0], turn[:, 1] = cos.numpy()[:, 0, 0], sin.numpy()[:, 0, 0]
    return turns


@functools.cache
def _kernels() -> ModuleType:
    """It imports numba, so it loads on first use."""
    return importlib.import_module("hf_longctx.ops.cpu.layer")
