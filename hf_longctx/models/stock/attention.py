"""Our attention, in transformers' registries of attention functions and of masks.

A stock model asks one registry for a mask, and hands the result to the other's function in each layer. Our mask is no
tensor. It only names the window and the padding, so nothing of size length × length is built.
"""

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from hf_longctx.layers.contract import Attend, Heads
from hf_longctx.messages import InputError, say_once
from hf_longctx.models.stock.blocks import attend_in_blocks
from hf_longctx.models.stock.shared_rows import SHARED
from hf_longctx.ops.attention.op import attention
from hf_longctx.ops.attention.reference import Pattern
from hf_longctx.parallel.split import Split
from hf_longctx.segments import Layout, Segments, read_layout, take

NAME = "hf_longctx"  # as an `attn_implementation`
# The `seq_idx` of the pass that is running, for its masks. Some families hand no further arguments to their layers.
DOCUMENTS: ContextVar[Tensor | None] = ContextVar("documents", default=None)
ATTEND: ContextVar[Attend | None] = ContextVar("attend", default=None)  # that pass's `attend`, in the same way


@dataclass
class Visible:
    """Which keys the queries of one pass see. All layers of one kind share it."""

    ndim: ClassVar[int] = 4  # transformers takes such a mask as finished
    window: int | None
    keys: int  # up to the last query's own; a static cache has empty slots behind them
    real: Tensor | None  # (batch, keys) bool, if any key is padding
    seq_idx: Tensor | None  # (batch, length), if a row holds several documents
    split: Split | None = None  # if ranks share the rows. It then knows their documents.
    attend: Attend | None = field(default_factory=ATTEND.get)
    _arranged: tuple[Layout, Tensor | None] | None = field(default=None, repr=False)

    def __getitem__(self, index: tuple[slice, ...]) -> "Visible":
        """`mask[:, :, -n:, :]`, for the last n queries. In `generate`, layers that share keys compute no others."""
        whole, queries = slice(None), index[2]
        if index != (whole, whole, slice(queries.start, None), whole) or (queries.start or 0) > 0:
            raise InputError("Its attention needs a mask of size length × length.")
        if not queries.start:
            return self
        if self.seq_idx is None:
            return Visible(self.window, self.keys, self.real, None)
        kept = self.seq_idx[:, queries]
        in_reach = self.seq_idx >= kept.amin(1, keepdim=True)  # the finished documents count as padding
        return Visible(self.window, self.keys, in_reach if self.real is None else in_reach & self.real, kept)

    def arranged(self, q: Tensor) -> tuple[Layout, Tensor | None]:
        """The queries' layout, and the order of keys that puts each row's real ones side by side."""
        if self._arranged is None:
            (batch, _, length, _), real, seq_idx = q.shape, self.real, self.seq_idx
            if real is None:
                self._arranged = read_layout(q[:, 0], seq_idx=seq_idx), None
            else:
                cached = real[:, :-length].to(q.device, torch.uint8)
                layout = read_layout(q[:, 0], real, seq_idx=seq_idx, past=cached.sum(1) if cached.numel() else None)
                new = layout.arrange(torch.arange(self.keys - length, self.keys, device=q.device).expand(batch, -1))
                self._arranged = layout, torch.cat([cached.argsort(dim=1, stable=True), new], 1)
        return self._arranged


@torch.compiler.disable
def _mask(
    q_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    attention_mask: Tensor | Visible | None = None,
    local_size: int | None = None,
    use_vmap: bool = False,
    config: PreTrainedConfig | None = None,
    **_: object,
) -> Visible:
    if isinstance(attention_mask, Visible):  # `generate` has made it already
        return attention_mask
    if use_vmap or local_size not in (None, getattr(config, "sliding_window", None)):
        raise InputError("Its attention has a pattern other than a causal window.")
    end = int(q_offset) + q_length
    real = None if attention_mask is None else attention_mask[:, kv_offset:end]
    if real is not None and real.shape[1] != end - kv_offset:
        raise ValueError(f"attention_mask must cover the cached tokens too, and so have {end} columns.")
    split = shared.split if (shared := SHARED.get()) else None
    return Visible(local_size, end - kv_offset, None if real is None or real.all() else real, DOCUMENTS.get(), split)


@torch.compiler.disable
def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Visible,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    """Take (batch, heads, length, d) and return (batch, length, heads, d). `s_aux` holds each head's sink."""
    if not isinstance(attention_mask, Visible):
        raise InputError("Its attention needs a mask of size length × length.")
    if dropout:
        say_once(f"An attention dropout of {dropout} is ignored: training applies none.")
    q, k, v = (
        query.to(value.dtype),
        key[:, :, : attention_mask.keys].to(value.dtype),
        value[:, :, : attention_mask.keys],
    )
    pattern = Pattern(q.shape[3] ** -0.5 if scaling is None else scaling, attention_mask.window)
    if (split := attention_mask.split) is not None:
        q, k, v = (t.transpose(1, 2) for t in split.by_heads(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)))
        out = _attend_by(split.whole, q, k, v, pattern, softcap, None if s_aux is None else split.own_heads(s_aux))
        return split.by_tokens(out, query.shape[1]).contiguous(), None
    if attention_mask.attend is not None:
        return attention_mask.attend(Heads(module, q, k, v, pattern, softcap, s_aux)).contiguous(), None
    layout, order = attention_mask.arranged(q)
    if order is not None:
        k, v = (take(t, order.to(t.device), 2) for t in (k, v))
        q = layout.arrange(q.transpose(1, 2)).transpose(1, 2)
    return layout.restore(_attend_by(layout.segments, q, k, v, pattern, softcap, s_aux)).contiguous(), None


def _attend_by(
    segments: Segments, q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, cap: float | None, sinks: Tensor | None
) -> Tensor:
    """Attend within the documents of `segments`, and return (batch, length, heads, d)."""
    segments, width = segments.to(q.device), v.shape[3]
    if cap or sinks is not None:
        return attend_in_blocks(q, k, v, segments, pattern, cap, sinks).transpose(1, 2)
    widest = max(q.shape[3], width)  # the kernels take one width, and latent attention has narrower values
    q, k, v = (t if t.shape[3] == widest else F.pad(t, (0, widest - t.shape[3])) for t in (q, k, v))
    return attention(q, k, v, segments, pattern)[..., :width].transpose(1, 2)


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, _mask)
