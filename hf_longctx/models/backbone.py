"""The backbone of both families: embeddings, blocks and the final norm. Document boundaries are read here."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.cache_utils import Cache, DynamicCache
from transformers.modeling_outputs import BaseModelOutputWithPast
from transformers.utils import can_return_tuple

from hf_longctx.compat import CACHE, CACHE_NAMES
from hf_longctx.layers import rope
from hf_longctx.layers.block import Block, stream_norm
from hf_longctx.layers.contract import Context, State
from hf_longctx.messages import InputError, say_once
from hf_longctx.models import cache as caching
from hf_longctx.models.cache import Progress
from hf_longctx.models.config import BackboneConfig, LongCtxConfig, LongCtxHybridConfig
from hf_longctx.models.init import initialise
from hf_longctx.models.offload import Offloading
from hf_longctx.models.publishing import Publishing
from hf_longctx.models.rope_length import rope_lengths
from hf_longctx.models.static_cache import Buffers, StaticStateCache
from hf_longctx.ops.tensors import widen
from hf_longctx.segments import Layout, read_layout


class BaseModel(Offloading, Publishing, PreTrainedModel):
    config: BackboneConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules: ClassVar = ["Block"]
    _skip_keys_device_placement: ClassVar = list(CACHE_NAMES)
    _supports_sdpa = True
    _supports_flash_attn = True

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        initialise(module, self.config)

    @classmethod
    def register_for_auto_class(cls, auto_class: object = None) -> None:
        """As on the config: the stub stands in for the source."""


class Backbone(BaseModel):
    def __init__(self, config: BackboneConfig) -> None:
        super().__init__(config)
        chosen = config._attn_implementation or "sdpa"
        if chosen not in ("sdpa", "eager") and "flash" not in chosen:  # others would ignore the boundaries
            raise InputError(f"attn_implementation={chosen!r} is not supported. Use sdpa, eager or a flash attention.")
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(Block(config, i) for i in range(config.num_hidden_layers))
        self.norm = stream_norm(config)
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        *,
        cache: Cache | None = None,
        seq_idx: Tensor | None = None,
        cu_seq_lens_q: Tensor | None = None,
        prompt_lengths: Tensor | None = None,
        output_hidden_states: bool | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        """Each document of a packed row is computed as if it were alone.

        Documents are given by `cu_seq_lens_q` or `seq_idx`, else by where `position_ids` does not increase.
        `cache` and `past_key_values` are two names for one argument. `prompt_lengths` is set by `generate`.
        """
        config = self.config
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Give either input_ids or inputs_embeds.")
        if kwargs.get("output_attentions"):
            say_once("output_attentions is ignored: these models return no length × length matrix.")
        inputs = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        if 0 in inputs.shape:
            raise ValueError("The input holds no tokens.")
        cache = past_key_values if cache is None else cache
        if cache is None and (config.use_cache and not self.training if use_cache is None else use_cache):
            cache = DynamicCache()

        buffers = cache.for_input(inputs) if isinstance(cache, StaticStateCache) else None
        states, progress = caching.read(cache, len(self.layers)) if buffers is None else buffers.read()
        if progress.position is not None and len(progress.position) != len(inputs):
            raise ValueError(f"The cache holds {len(progress.position)} rows, and the input {len(inputs)}.")
        boundaries = attention_mask, position_ids, seq_idx, cu_seq_lens_q
        layout = read_layout(inputs, *boundaries, next_position=progress.position, past=progress.past)
        inputs = layout.arrange(inputs)
        lengths = rope_lengths(config, layout, progress.position, prompt_lengths)
        if lengths is not None and progress.rope_length is not None and (lengths[:, 0] != progress.rope_length).any():
            states = self._refill(progress, lengths[:, :1])
        if cache is not None and buffers is None:
            progress = _advance(progress, layout, inputs, lengths)

        hidden, context = self.enter(inputs, layout, lengths, buffers)
        record = config.output_hidden_states if output_hidden_states is None else output_hidden_states
        recorded = []
        for index, layer in enumerate(self.layers):
            if record:
                recorded.append(layout.restore(hidden))
            hidden, state = layer(hidden, context, states[index])
            if buffers is not None:
                buffers.write(index, state)
            elif cache is not None:
                caching.write(cache, index, state, progress)
            states[index] = state = {}  # free both states before the next layer runs
        if buffers is not None:
            buffers.advance(layout)

        hidden = layout.restore(self.leave(hidden))
        hidden_states = (*recorded, hidden) if record else None
        return BaseModelOutputWithPast(last_hidden_state=hidden, hidden_states=hidden_states, **{CACHE: cache})

    def enter(
        self, inputs: Tensor, layout: Layout, lengths: Tensor | None, buffers: Buffers | None = None
    ) -> tuple[Tensor, Context]:
        """The residual stream and the context that the first layer takes."""
        config, context = self.config, Context(layout.segments, None, in_place=buffers is not None)
        if config.uses_rope:
            held = None if buffers is None else buffers.frequencies  # a copy from the host would stall a step
            context.rotation = rope.rotation_by(held or rope.frequencies(config, lengths), layout.positions)
            if config.sink_tokens and config.sliding_window:
                plain = held or rope.frequencies(config)
                context.far_rotations = rope.sink_rotations(plain, config.sliding_window, inputs.device)
            if config.self_extend:
                sizes = config.self_extend["neighbor_window"], config.self_extend["group_size"]
                context.far_rotations = rope.grouped_rotations(rope.frequencies(config), layout.positions, *sizes)
        hidden = inputs if config.embedding_multiplier == 1 else inputs * config.embedding_multiplier
        return widen(hidden) if config.residual_in_fp32 else hidden, context

    def leave(self, residual: Tensor) -> Tensor:
        """The last hidden state, from the last layer's residual stream."""
        hidden, multiplier = self.norm(residual)[0], self.config.final_multiplier
        return hidden if multiplier == 1 else hidden * multiplier

    def _refill(self, progress: Progress, lengths: Tensor) -> list[State]:
        """Read the open documents again under new frequencies.

        Turning the cached keys would not do: from the second layer on, they depend on the old frequencies.
        """
        assert progress.inputs is not None
        columns = torch.arange(progress.seen, device=progress.inputs.device)
        mask = None if progress.past is None else columns >= progress.seen - progress.past[:, None]
        layout = read_layout(progress.inputs, mask, progress.positions)
        hidden, context = self.enter(layout.arrange(progress.inputs), layout, lengths)
        states = []
        for layer in self.layers:
            hidden, state = layer(hidden, context, {})
            states.append(state)
        return states


def _advance(progress: Progress, layout: Layout, inputs: Tensor, lengths: Tensor | None) -> Progress:
    segments, seen = layout.segments, progress.seen + layout.segments.length
    position = segments.last_tokens(layout.positions, 1)[:, 0] + 1
    if segments.lengths is not None:  # a row may be all padding
        position = torch.where(segments.lengths > 0, position, 0 if progress.position is None else progress.position)
    uniform = segments.starts is None and segments.lengths is None and segments.past is None
    advanced = Progress(seen, position, None if uniform else segments.open_lengths(progress.seen, inputs.device))
    if lengths is None:
        return advanced

    def append(old: Tensor | None, new: Tensor) -> Tensor:
        return segments.last_tokens(new if old is None else torch.cat([old, new], 1), seen)

    history = append(progress.inputs, inputs), append(progress.positions, layout.positions)
    return replace(advanced, inputs=history[0], positions=history[1], rope_length=lengths[:, -1])


class LongCtxModel(Backbone):
    config: LongCtxConfig


class LongCtxHybridModel(Backbone):
    config: LongCtxHybridConfig
