"""Grouped-query attention with RoPE. Its state is the keys and values that later tokens can still see."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from hf_longctx.layers import growing
from hf_longctx.layers.contract import PER_TOKEN, Context, Heads, MixerSpec, Part, Shapes, State, check_positive
from hf_longctx.layers.cost import Activations, Step
from hf_longctx.layers.init import projection
from hf_longctx.layers.mixers.conv import CausalConv
from hf_longctx.layers.norm import Norm
from hf_longctx.layers.rope import Rotation
from hf_longctx.messages import InputError
from hf_longctx.ops.attention.decode import decode_in_place, slot_of
from hf_longctx.ops.attention.reference import Pattern
from hf_longctx.ops.linear import project
from hf_longctx.segments import Segments, take


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(MixerSpec):
    title, term, attends = "attention", "self-attention projections", True
    layer_idx: int
    pattern: Pattern  # an extension can change it, so the module takes it from each pass's context instead
    norm_eps: float
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    attention_bias: bool
    attention_output_bias: bool
    attention_conv_kernel: int
    attention_gate: bool
    qk_norm: bool
    norm_type: str

    def __post_init__(self) -> None:
        check_positive(self, "num_key_value_heads")
        if self.num_attention_heads % self.num_key_value_heads:
            raise InputError("num_key_value_heads must divide num_attention_heads.")

    def build(self) -> Part:
        return Attention(self)

    def state_shapes(self, tokens: int) -> Shapes:
        heads, width, kept = self.num_key_value_heads, self.head_dim, _tokens_kept(tokens, self.pattern)
        key_width = 2 * width if self.pattern.sinks or self.pattern.neighbors else width  # see `Pattern`
        shapes: Shapes = {"keys": (heads, kept, key_width), "values": (heads, kept, width)}
        if self.attention_conv_kernel:
            shapes["conv"] = (self.attention_conv_kernel - 1, (self.num_attention_heads + 2 * heads) * width)
        return shapes

    def activations(self, itemsize: int, on_cpu: bool) -> Activations:
        heads = (7 if self.attention_gate else 3) * self.num_attention_heads + 2 * self.num_key_value_heads
        kept = (self.hidden_size + heads * self.head_dim) * itemsize
        return Activations(kept, kept + (4 * self.hidden_size if on_cpu and itemsize < 4 else 0))  # a float32 copy

    def work(self, length: int) -> Step | None:
        reach = self.pattern.window + self.pattern.sinks if self.pattern.window else length
        return Step.scores("self", self.num_attention_heads, self.head_dim, length, length, reach)

    def halo(self) -> int:
        return self.attention_conv_kernel

    def rollback_obstacle(self) -> str | None:
        if self.attention_conv_kernel:
            return super().rollback_obstacle()
        return "a sliding window" if self.pattern.window else None

    def to_buffers(self, state: State, past: Tensor, room: int) -> State:
        slots = {name: _to_slots(state[name].detach(), past, self.pattern, room) for name in PER_TOKEN}
        return slots | super().to_buffers({name: t for name, t in state.items() if name not in slots}, past, room)

    def from_buffers(self, state: State, past: Tensor, seen: int) -> State:
        return state | {name: _from_slots(state[name], past, self.pattern, seen) for name in PER_TOKEN}


class Attention(Part):
    def __init__(self, spec: AttentionSpec) -> None:
        super().__init__()
        self.layer_idx, self.head_dim = spec.layer_idx, spec.head_dim
        self.query_heads, self.key_heads = spec.num_attention_heads, spec.num_key_value_heads
        queries, keys = self.query_heads * self.head_dim, self.key_heads * self.head_dim
        self.gated = spec.attention_gate  # each head's query is then followed by the gate of its output
        self.q_proj = nn.Linear(spec.hidden_size, 2 * queries if self.gated else queries, bias=spec.attention_bias)
        self.k_proj = nn.Linear(spec.hidden_size, keys, bias=spec.attention_bias)
        self.v_proj = nn.Linear(spec.hidden_size, keys, bias=spec.attention_bias)
        self.o_proj = projection(queries, spec.hidden_size, spec.attention_output_bias, "output")
        offset = spec.norm_type == "offset_rms"
        self.q_norm = Norm(self.head_dim, spec.norm_eps, offset=offset) if spec.qk_norm else None
        self.k_norm = Norm(self.head_dim, spec.norm_eps, offset=offset) if spec.qk_norm else None
        taps = spec.attention_conv_kernel
        self.conv1d = CausalConv(queries + 2 * keys, taps, bias=True, silu=False) if taps else None

    def forward(self, hidden: Tensor, context: Context, state: State) -> tuple[Tensor, State]:
        segments, pattern, new_state = context.segments, context.pattern_of(self.layer_idx), {}
        (q, k, v), gate = project(hidden, self.q_proj, self.k_proj, self.v_proj), None
        if self.gated:
            q, gate = (half.flatten(2) for half in q.unflatten(2, (self.query_heads, -1)).chunk(2, -1))
        if self.conv1d is not None:
            mixed, new_state["conv"] = self.conv1d(torch.cat([q, k, v], -1), context, state.get("conv"))
            q, k, v = mixed.split([q.shape[-1], k.shape[-1], v.shape[-1]], -1)
        q, k, v = self.heads(q, self.q_norm), self.heads(k, self.k_norm), self.heads(v)
        q, k = _rotate(q, k, context, pattern)
        if context.split is not None:
            (q, k, v), segments = context.split.by_heads(q, k, v), context.split.whole

        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)  # (batch, heads, length, d)
        if context.attend is not None:
            return self._output(context.attend(Heads(self, q, k, v, pattern)).flatten(2), gate), new_state
        if context.in_place:
            out = decode_in_place(q, k, v, state["keys"], state["values"], segments, pattern)
        else:
            if state:
                k, v = growing.append(state["keys"], k), growing.append(state["values"], v)
            out = context.attention_kernel(q, k, v, segments, pattern)
            new_state["keys"], new_state["values"] = (still_visible(t, segments, pattern) for t in (k, v))
        out = out.transpose(1, 2)
        if context.split is not None:
            out = context.split.by_tokens(out, self.query_heads)
        return self._output(out.flatten(2), gate), new_state

    def _output(self, attended: Tensor, gate: Tensor | None) -> Tensor:
        return project(attended if gate is None else attended * gate.sigmoid(), self.o_proj)[0]

    def heads(self, x: Tensor, norm: Norm | None = None) -> Tensor:
        """(batch, length, heads · d) → (batch, length, heads, d)."""
        heads = x.unflatten(2, (-1, self.head_dim))
        return heads if norm is None else norm(heads.flatten(1, 2))[0].view(heads.shape).to(x.dtype)


def rotations_for(context: Context, pattern: Pattern) -> list[tuple[Rotation, Rotation] | None]:
    """How each set of features turns queries and keys; see `Pattern`. None stands for a set that is not turned."""
    near = context.window_rotation if pattern.window else context.rotation
    sets = [None if near is None else (near, near)]
    if pattern.sinks or pattern.neighbors:
        sets.append(context.sink_rotations if pattern.window else context.far_rotations)
    return sets


def _rotate(q: Tensor, k: Tensor, context: Context, pattern: Pattern) -> tuple[Tensor, Tensor]:
    sets = [(q, k) if own is None else (own[0].apply(q), own[1].apply(k)) for own in rotations_for(context, pattern)]
    if len(sets) == 1:
        return sets[0]
    (near_q, near_k), (far_q, far_k) = sets
    return torch.cat([near_q, far_q], -1), torch.cat([near_k, far_k], -1)


def _tokens_kept(tokens: int, pattern: Pattern) -> int:
    """How many of a row's tokens the next token can still see."""
    return tokens if pattern.window is None else min(tokens, pattern.sinks + pattern.window - 1)


def still_visible(x: Tensor, segments: Segments, pattern: Pattern) -> Tensor:
    """The keys or values to keep, right-aligned. Sinks and window then read as one short document.

    While there is room behind them, those that have left the window stay too. They are then dropped a block at a time.
    """
    if segments.lengths is None and growing.has_room(x):
        return x
    total, kept = x.shape[2], _tokens_kept(x.shape[2], pattern)
    if not pattern.sinks or kept == total:
        return segments.last_tokens(x, kept, dim=2)
    document = segments.open_lengths(total - segments.length, x.device)[:, None]
    end = total if segments.lengths is None else total - segments.length + segments.lengths[:, None]
    slots = torch.arange(kept, device=x.device)
    is_sink = (slots < pattern.sinks) & (document > kept)
    return take(x, (end + slots - torch.where(is_sink, document, kept)).clamp(min=0), dim=2)


def _to_slots(x: Tensor, past: Tensor, pattern: Pattern, room: int) -> Tensor:
    """Lay right-aligned keys or values out as the static cache holds them. Unused slots repeat used ones."""
    past, kept = past.to(x.device)[:, None], x.shape[2]
    slots = room if pattern.window is None else min(room, pattern.sinks + pattern.window)
    if kept == 0:  # a window of one token
        return x.new_zeros(*x.shape[:2], slots, x.shape[3])
    slot = torch.arange(slots, device=x.device)
    column = kept - past.clamp(max=kept) + slot
    if pattern.window is not None:  # a slot of the ring holds the latest token that falls on it
        column = torch.where(slot < pattern.sinks, column, kept - 1 - (past - 1 - slot) % pattern.window)
    return take(x, column.clamp(0, kept - 1), dim=2)


def _from_slots(x: Tensor, past: Tensor, pattern: Pattern, seen: int) -> Tensor:
    """The inverse of `_to_slots`."""
    past, kept = past.to(x.device)[:, None], _tokens_kept(seen, pattern)
    behind = torch.arange(kept, 0, -1, device=x.device)
    place = past.clamp(max=kept) - behind  # among the row's kept tokens
    token = torch.where(place < pattern.sinks, place, past - behind)
    return take(x, slot_of(token.clamp(min=0), pattern), dim=2)
