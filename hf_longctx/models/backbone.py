"""The backbone of every model: embeddings, blocks and the final norm. Document boundaries are read here."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, ClassVar, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.cache_utils import Cache, DynamicCache
from transformers.modeling_outputs import BaseModelOutputWithPast
from transformers.utils import can_return_tuple

from hf_longctx.compat import CACHE_NAMES, without_hub_kernels
from hf_longctx.layers.block import Block
from hf_longctx.layers.contract import Attend, Context, State, scaled
from hf_longctx.layers.init import initialise
from hf_longctx.messages import InputError, say_once
from hf_longctx.models.config import BackboneConfig, LongCtxConfig, LongCtxHybridConfig
from hf_longctx.models.decoding import cache as caching
from hf_longctx.models.decoding.static_cache import StaticStateCache
from hf_longctx.models.extension import note_training
from hf_longctx.models.internals import attention_kernel
from hf_longctx.models.memory.offload import Offloading
from hf_longctx.models.publishing import Publishing
from hf_longctx.models.rope import Held, add_rotations, rope_lengths
from hf_longctx.ops.tensors import widen
from hf_longctx.segments import Layout, read_layout


@dataclass
class BackboneOutput(BaseModelOutputWithPast):
    router_loss: Tensor | None = None  # (batch, length), of all layers that route


class BaseModel(Offloading, Publishing, PreTrainedModel):
    config: BackboneConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules: ClassVar = ["Block"]
    _skip_keys_device_placement: ClassVar = list(CACHE_NAMES)
    _keep_in_fp32_modules_strict: ClassVar = ["choice_bias"]  # its steps are finer than half precision's
    _supports_sdpa = True
    _supports_flash_attn = True

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        config = self.config
        branches = sum((kind != "none") + config.has_mlp(index) for index, kind in enumerate(config.mixers))
        initialise(module, config.initializer_range, branches)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: object, **kwargs: Any) -> Any:
        """transformers' `from_pretrained`, which here takes kernels from the Hub only if asked to."""
        loaded = super().from_pretrained(pretrained_model_name_or_path, *args, **without_hub_kernels(kwargs))
        note_training(loaded[0] if kwargs.get("output_loading_info") else loaded)
        return loaded

    @classmethod
    def register_for_auto_class(cls, auto_class: object = None) -> None:
        """Does nothing, as on the config: a saved model has the stub in place of the source."""


class Backbone(BaseModel):
    def __init__(self, config: BackboneConfig) -> None:
        super().__init__(config)
        attention_kernel(self)  # refuses one that cannot work
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(Block(spec) for spec in config.layer_specs())
        self.norm = config.layer(0).build_norm()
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
        balance_experts: bool | None = None,
        attend: Attend | None = None,
        **kwargs: object,
    ) -> BackboneOutput:
        """Compute the last hidden states. Each document of a packed row is computed as if it were alone.

        Documents are given by `cu_seq_lens_q` or `seq_idx`, else by where `position_ids` does not increase.
        `cache` and `past_key_values` are two names for one argument. `prompt_lengths` is set by `generate`.
        `balance_experts` overrides the config's field, and `attend` takes the place of attention.
        """
        config = self.config
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Give either input_ids or inputs_embeds.")
        if kwargs.get("output_router_logits") and config.num_experts:
            raise InputError("These models return no router logits. For the balancing loss, set balance_experts=True.")
        if kwargs.get("output_attentions"):
            say_once("output_attentions is ignored: these models return no length × length matrix.")
        inputs = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        if 0 in inputs.shape:
            raise ValueError("The input holds no tokens.")
        cache = past_key_values if cache is None else cache
        if cache is None and (config.use_cache and not self.training if use_cache is None else use_cache):
            cache = DynamicCache()

        buffers = cache.for_input(inputs) if isinstance(cache, StaticStateCache) else None
        progress = caching.Progress(0, buffers.position, buffers.past) if buffers else caching.progress_of(cache)
        if progress.position is not None and len(progress.position) != len(inputs):
            raise ValueError(f"The cache holds {len(progress.position)} rows, and the input {len(inputs)}.")
        boundaries = attention_mask, position_ids, seq_idx, cu_seq_lens_q
        layout = read_layout(inputs, *boundaries, next_position=progress.position, past=progress.past)
        inputs = layout.arrange(inputs)
        lengths = rope_lengths(config, layout, progress.position, prompt_lengths)
        if lengths is not None and progress.rope_length is not None and (lengths[:, 0] != progress.rope_length).any():
            self._refill(cache, progress, lengths[:, :1])

        context = self.make_context(layout, lengths, buffers.frequencies if buffers else None)
        context.balances = context.balances if balance_experts is None else balance_experts
        context.attend = attend
        read: Callable[[int], State] | None = partial(caching.read, cache) if progress.seen else None
        write: Callable[[int, State], None] | None = None
        if buffers:
            read, write, context.in_place = buffers.read, buffers.write, True
        elif cache is not None:
            write = partial(caching.write, cache, progress.after(layout, inputs, lengths))
        record = config.output_hidden_states if output_hidden_states is None else output_hidden_states
        recorded: list[Tensor] = []
        hidden, router_loss = self.run_layers(inputs, context, read, write, recorded if record else None)
        if buffers:
            buffers.advance(layout)

        hidden = layout.restore(hidden)
        hidden_states = (*map(layout.restore, recorded), hidden) if record else None
        router_loss = None if router_loss is None else layout.restore(router_loss)
        return BackboneOutput(hidden, cache, hidden_states, router_loss=router_loss)

    def make_context(self, layout: Layout, lengths: Tensor | None = None, held: Held | None = None) -> Context:
        """What the layers need for one pass."""
        config = self.config
        context = Context(layout.segments, config.attention_pattern, attention_kernel(self))
        context.balances = config.balance_experts
        if config.uses_rope:
            add_rotations(context, config, layout.positions, lengths, held)
        return context

    def run_layers(
        self,
        inputs: Tensor,
        context: Context,
        read: Callable[[int], State] | None = None,
        write: Callable[[int, State], None] | None = None,
        recorded: list[Tensor] | None = None,
        first: int | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Turn embeddings into the last hidden states and the routers' loss. This is the only loop over the layers.

        A layer's state comes from `read` just before it runs, and its new state goes to `write` just after, so that
        no state is held for longer than the caller wants. `recorded` gets each layer's input. With `first`, the pass
        begins at that layer, and `inputs` is what was recorded for it.
        """
        config, routed, routings = self.config, None, None
        hidden = scaled(inputs, config.embedding_multiplier) if first is None else inputs
        hidden = widen(hidden) if config.residual_in_fp32 else hidden
        for index, layer in islice(enumerate(self.layers), first, config.num_hidden_layers):  # an early exit lowers it
            if recorded is not None:
                recorded.append(hidden)
            hidden, state, routing = layer(hidden, context, {} if read is None else read(index))
            if write is not None:
                write(index, state)
            del state
            if routing is not None and context.balances:
                routed = cast(Block, layer).feed_forward
                routings = routing if routings is None else routings.to(routing.device) + routing
        hidden = scaled(self.norm(hidden)[0], config.final_multiplier)
        if routed is None or routings is None:
            return hidden, None
        return hidden, routed.router_loss(routings, context.to(routings.device).segments.padding()).to(hidden.device)

    def _refill(self, cache: Cache, progress: caching.Progress, lengths: Tensor) -> None:
        """Read the open documents into the cache again, under new frequencies.

        Turning the cached keys would not do: from the second layer on, they depend on the old frequencies.
        """
        assert progress.inputs is not None
        columns = torch.arange(progress.seen, device=progress.inputs.device)
        mask = None if progress.past is None else columns >= progress.seen - progress.past[:, None]
        layout = read_layout(progress.inputs, mask, progress.positions)
        write = partial(caching.write, cache, replace(progress, rope_length=lengths[:, 0]))
        self.run_layers(layout.arrange(progress.inputs), self.make_context(layout, lengths), write=write)


class LongCtxModel(Backbone):
    config: LongCtxConfig


class LongCtxHybridModel(Backbone):
    config: LongCtxHybridConfig
