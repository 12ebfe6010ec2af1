"""Grouped-query attention with RoPE. Its state is the keys and values that later tokens can still see."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from hf_longctx.layers.contract import Context, State, output_projection
from hf_longctx.layers.conv import CausalConv
from hf_longctx.layers.norm import Norm
from hf_longctx.ops.attention.decode import decode_in_place
from hf_longctx.ops.attention.op import attention
from hf_longctx.ops.attention.reference import Pattern, reference
from hf_longctx.segments import Segments, take

if TYPE_CHECKING:
    from hf_longctx.models.config import BackboneConfig


class Attention(nn.Module):
    is_causal = True  # read by transformers' flash attention

    def __init__(self, config: "BackboneConfig", layer_idx: int) -> None:
        super().__init__()
        self.config, self.layer_idx, self.head_dim = config, layer_idx, config.head_dim
        queries, keys = config.num_attention_heads * self.head_dim, config.num_key_value_heads * self.head_dim
        self.q_proj = nn.Linear(config.hidden_size, queries, bias=config.attention_bias)
        self.k_proj = nn.Linear(config.hidden_size, keys, bias=config.attention_bias)
        self.v_proj = nn.Linear(config.hidden_size, keys, bias=config.attention_bias)
        self.o_proj = output_projection(queries, config.hidden_size, bool(config.attention_output_bias))
        self.q_norm = Norm(self.head_dim, config.norm_eps) if config.qk_norm else None
        self.k_norm = Norm(self.head_dim, config.norm_eps) if config.qk_norm else None
        taps = config.attention_conv_kernel
        self.conv1d = CausalConv(queries + 2 * keys, taps, bias=True, silu=False) if taps else None

    def forward(self, hidden: Tensor, context: Context, state: State) -> tuple[Tensor, State]:
        segments, new_state = context.segments, {}
        pattern = self.config.attention_pattern(self.layer_idx)
        q, k, v = self.q_proj(hidden), self.k_proj(hidden), self.v_proj(hidden)
        if self.conv1d is not None:
            mixed, new_state["conv"] = self.conv1d(torch.cat([q, k, v], -1), context, state.get("conv"))
            q, k, v = mixed.split([q.shape[-1], k.shape[-1], v.shape[-1]], -1)
        if context.attend is not None:
            return self.o_proj(context.attend(self, q, k, v)), new_state
        q, k, v = self.heads(q, self.q_norm), self.heads(k, self.k_norm), self.heads(v)
        q, k = self._rotate(q, k, context, pattern)
        if context.split is not None:
            (q, k, v), segments = context.split.by_heads(q, k, v), context.split.whole

        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)  # (batch, heads, length, d)
        if context.in_place:
            out = decode_in_place(q, k, v, state["keys"], state["values"], segments, pattern)
        else:
            if state:
                k, v = torch.cat([state["keys"], k], 2), torch.cat([state["values"], v], 2)
            out = self._attend(q, k, v, segments, pattern)
            new_state["keys"], new_state["values"] = (_still_visible(t, segments, pattern) for t in (k, v))
        out = out.transpose(1, 2)
        if context.split is not None:
            out = context.split.by_tokens(out, self.config.num_attention_heads)
        return self.o_proj(out.flatten(2)), new_state

    def heads(self, x: Tensor, norm: Norm | None = None) -> Tensor:
        """(batch, length, heads · d) → (batch, length, heads, d)."""
        heads = x.unflatten(2, (-1, self.head_dim))
        return heads if norm is None else norm(heads.flatten(1, 2))[0].view(heads.shape).to(x.dtype)

    def _rotate(self, q: Tensor, k: Tensor, context: Context, pattern: Pattern) -> tuple[Tensor, Tensor]:
        rotation = context.rotation
        near = (q, k) if rotation is None else (rotation.apply(q), rotation.apply(k))
        if not (pattern.sinks or pattern.neighbors):
            return near
        if context.far_rotations is not None:
            q, k = context.far_rotations[0].apply(q), context.far_rotations[1].apply(k)
        return torch.cat([near[0], q], -1), torch.cat([near[1], k], -1)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, segments: Segments, pattern: Pattern) -> Tensor:
        implementation = self.config._attn_implementation or "sdpa"
        if implementation == "eager":
            return reference(q, k, v, segments, pattern)
        return attention(q, k, v, segments, pattern, None if implementation == "sdpa" else self._flash)

    def _flash(self, q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, longest: int, pattern: Pattern) -> Tensor:
        """The flash attention that the user chose, in its variable-length form."""
        out, _ = ALL_ATTENTION_FUNCTIONS[self.config._attn_implementation](
            self,
            *(t.transpose(0, 1)[None] for t in (q, k, v)),
            None,
            scaling=pattern.scale,
            sliding_window=pattern.window,
            cu_seq_lens_q=offsets,
            cu_seq_lens_k=offsets,
            max_length_q=longest,
            max_length_k=longest,
        )
        return out[0]


def _still_visible(x: Tensor, segments: Segments, pattern: Pattern) -> Tensor:
    """The keys or values to keep, right-aligned. Sinks and window then read as one short document."""
    total = x.shape[2]
    kept = total if pattern.window is None else min(total, pattern.sinks + pattern.window - 1)
    if not pattern.sinks or kept == total:
        return segments.last_tokens(x, kept, dim=2)
    document = segments.open_lengths(total - segments.length, x.device)[:, None]
    end = total if segments.lengths is None else total - segments.length + segments.lengths[:, None]
    slots = torch.arange(kept, device=x.device)
    is_sink = (slots < pattern.sinks) & (document > kept)
    return take(x, (end + slots - torch.where(is_sink, document, kept)).clamp(min=0), dim=2)
