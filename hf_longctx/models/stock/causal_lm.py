"""A stock causal language model that packs exactly, and computes its loss without full logits.

It is an object of a subclass of its stock class. Every layer runs transformers' own code.
"""

import contextlib
import dataclasses
import functools
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.utils import ModelOutput

from hf_longctx.compat import CACHE, CACHE_NAMES
from hf_longctx.messages import InputError
from hf_longctx.models.causal_lm import mean_loss, next_labels
from hf_longctx.models.decoder import Decoder, evaluating, head_inputs, input_device
from hf_longctx.models.memory.offload import Offloading
from hf_longctx.models.publishing import Publishing
from hf_longctx.models.stock import attention, rotary
from hf_longctx.models.stock.config import Fields, StockConfig, adopt_config
from hf_longctx.models.stock.shared_rows import own_stretch
from hf_longctx.models.stock.subclass import by_name, subclass
from hf_longctx.models.stock.tiled_mlp import tile_mlps
from hf_longctx.ops.logprobs import IGNORE, Finish, token_logprobs
from hf_longctx.parallel.collectives import all_gather
from hf_longctx.segments import read_layout

if TYPE_CHECKING:
    from transformers import PreTrainedModel as _Model
else:
    _Model = object

_BOUNDARIES = ("attention_mask", "position_ids", "seq_idx", "cu_seq_lens_q")
_OF_OUR_BACKBONE = ("chunk_size", "carried_state")


class StockCausalLM(Offloading, Publishing, _Model):
    """Stands before a stock model class. `finish` is what the family does to its head's output."""

    config: StockConfig
    finish: Finish

    def generate(self, *args: object, **kwargs: Any) -> Any:
        """transformers' `generate`, with the cache under either of its names."""
        kwargs = {CACHE if name in CACHE_NAMES else name: value for name, value in kwargs.items()}
        # Chunks would get the frequencies of shorter prompts, and transformers 5.17 would read a cached prefix again.
        is_filled = kwargs.get(CACHE) is not None and kwargs[CACHE].get_seq_length() > 0
        if is_filled or self.config.rope_depends_on_length:
            kwargs.pop("prefill_chunk_size", None)
        generating = rotary.GENERATING.set(True)
        try:
            return super().generate(*args, **kwargs)
        finally:
            rotary.GENERATING.reset(generating)

    def prove_rope(self, slower_than: Fields | None) -> None:
        """Run a few tokens under the config's RoPE, and refuse it if the family's code cannot use it.

        No pair may turn faster than under the fields `slower_than`. One would, if the family had read a field that
        is now gone.
        """
        name = f"{self.config.model_type} with {self.config.rope['rope_type']} RoPE"
        try:
            is_finite = self._short_pass().isfinite().all()
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            raise InputError(f"A short pass of {name} failed ({error!r}). Try another method.") from error
        if not is_finite:
            raise InputError(f"A short pass of {name} gave logits that are not finite. Try another method.")
        if slower_than and rotary.speeds_up(self.base_model, slower_than):
            raise InputError(f"{name} would turn some pairs faster than in its training. Try another method.")

    def rotates_in_full_attention(self) -> bool:
        """False if only the layers with a window have RoPE, as in Cohere 2. The others then ignore their rotation."""
        full = [index for index in self.config.attention_layers if not self.config.window_of(index)]
        if len(full) in (0, self.config.num_hidden_layers):
            return True
        before, spoilt = self._short_pass(), []

        def spoil(module: nn.Module, args: tuple[object, ...], kwargs: dict[str, Any]) -> tuple[tuple[()], Fields]:
            inputs = by_name(module.forward, args, kwargs)
            if isinstance(rotation := inputs.get("position_embeddings"), tuple):
                spoilt.append(module)
                inputs["position_embeddings"] = tuple(torch.zeros_like(part) for part in rotation)
            return (), inputs

        with contextlib.ExitStack() as hooks:
            for index, mixer in Decoder(self).mixers().items():
                if index in full:
                    hooks.enter_context(mixer.register_forward_pre_hook(spoil, with_kwargs=True))
            return not (torch.equal(self._short_pass(), before) and len(spoilt) == len(full))

    def _short_pass(self) -> Tensor:
        ids = torch.arange(3, 8, device=input_device(self))[None] % self.config.vocab_size
        with evaluating(self):
            return self(input_ids=ids, use_cache=False).logits

    def _is_cache_stale(self, cached: int, unread: int, positions: Tensor | None) -> bool:
        """Whether the new tokens take a row to other frequencies than its cached keys were made with."""
        total = cached + unread
        if cached <= getattr(self.config, "original_max_position_embeddings", -1) < total:
            return True  # Phi-3's own code drops the cache here, and in transformers 5.17 does not read it again
        if not self.config.rope_depends_on_length:
            return False
        lengths = torch.tensor([total]) if positions is None else positions[..., -1] + 1
        before, after = (rotary.rope_lengths(self.config, n) for n in (lengths - unread, lengths))
        return not torch.equal(before, after)

    def run_to_head(self, inputs: dict[str, Any]) -> tuple[ModelOutput, Tensor]:
        """Run the stock pass with a head that reads one token. Return its outputs, and the states for the head.

        It has no label to predict, so its loss is only what the family adds, such as its routers' loss.
        """
        tokens = inputs["input_ids" if inputs.get("inputs_embeds") is None else "inputs_embeds"]
        nothing = {"labels": torch.full((len(tokens), 1), IGNORE, device=tokens.device), "num_items_in_batch": 1}
        with head_inputs(self) as taken, self.get_output_embeddings().register_forward_hook(_detached):
            outputs = self.stock_class.forward(self, **inputs | nothing | {"logits_to_keep": 0, "return_dict": True})
        (hidden,) = taken
        return outputs, hidden

    def run_stretch(self, inputs: dict[str, Any], targets: Tensor, group: dist.ProcessGroup) -> tuple[Tensor, Tensor]:
        """Run this rank's stretch of rows that all ranks are given. Return its states for the head, and its targets."""
        ids = inputs.get("input_ids")
        if ids is None or ids.shape != targets.shape or any(inputs.get(name) is not None for name in CACHE_NAMES):
            raise InputError("sequence_group needs input_ids, labels of their shape, and no cache.")
        if self.config._attn_implementation != attention.NAME:
            raise InputError(f"sequence_group needs the attn_implementation {attention.NAME!r}.")
        if self.config.rope_depends_on_length and any(map(rotary.has_rotary, Decoder(self).layers())):
            # Backward would compute such a layer's rotation again, knowing only of its stretch.
            raise InputError(f"{self.config.model_type} cannot share rows under a RoPE that depends on the length.")
        if inputs.get("output_router_logits", getattr(self.config, "output_router_logits", False)):
            raise InputError(
                "The experts' balancing loss needs whole rows, so it does not go with sequence_group. Set "
                "output_router_logits to false in the model's config, and in DPO router_aux_loss_coef to 0."
            )
        with own_stretch(ids, targets, read_layout(ids, *map(inputs.get, _BOUNDARIES)), group) as part:
            _, hidden = self.run_to_head({"input_ids": part.ids, "position_ids": part.positions, "use_cache": False})
        return hidden, part.targets

    def _across_ranks(self, inputs: dict[str, Any], targets: Tensor, group: dist.ProcessGroup) -> ModelOutput:
        """Return the loss alone, on every rank. The mean of the ranks' gradients is the true one."""
        hidden, own = self.run_stretch(inputs, targets, group)
        total = all_gather(Decoder(self).logprobs(hidden, own).sum(), group).sum()
        return CausalLMOutputWithPast(loss=mean_loss(total, targets, inputs.get("num_items_in_batch")))

    def _with_loss(self, inputs: dict[str, Any], targets: Tensor, skip_logits: bool) -> ModelOutput:
        count, kept = inputs.get("num_items_in_batch"), inputs.get("logits_to_keep", 0)
        (outputs, hidden), head = self.run_to_head(inputs), self.get_output_embeddings()
        if targets.shape != hidden.shape[:2]:
            raise ValueError(f"The labels are {tuple(targets.shape)}, but the input is {tuple(hidden.shape[:2])}.")

        total = token_logprobs(hidden, head, targets, self.config.vocab_size, self.finish).sum()
        predicted = (targets != IGNORE).sum().to(total.device)
        count = predicted if count is None else torch.as_tensor(count, device=total.device)
        loss = (outputs.loss.to(total.device) * predicted - total) / count.clamp(min=1e-9)
        kept = slice(-kept, None) if isinstance(kept, int) else kept
        return dataclasses.replace(
            outputs, loss=loss, logits=None if skip_logits else self.finish(head(hidden[:, kept]))
        )


def _detached(_: nn.Module, __: object, output: Tensor) -> Tensor:
    return output.detach()


def _members(stock: type[PreTrainedModel]) -> dict[str, object]:
    @functools.wraps(stock.forward)  # `generate` and `Trainer` read its signature
    def forward(self: StockCausalLM, *args: object, skip_logits: bool | None = None, **kwargs: object) -> Any:
        inputs = by_name(self.forward, args, kwargs)
        if given := [name for name in _OF_OUR_BACKBONE if inputs.pop(name, None) is not None]:
            raise self.config.lacks(given[0])
        labels, targets = inputs.pop("labels", None), inputs.pop("shift_labels", None)
        group = inputs.pop("sequence_group", None)
        attention.ATTEND.set(inputs.pop("attend", None))  # some families hand no further arguments to their decoder
        if labels is None and targets is None:
            if group is not None:
                raise InputError("sequence_group needs labels.")
            return stock.forward(self, **inputs)
        if targets is None:
            targets = next_labels(labels, *map(inputs.get, _BOUNDARIES))
        if group is None:
            outputs = self._with_loss(inputs, targets, self.training if skip_logits is None else skip_logits)
        else:
            outputs = self._across_ranks(inputs, targets, group)
        return outputs.to_tuple() if inputs.get("return_dict") is False else outputs

    @functools.wraps(stock.prepare_inputs_for_generation)
    def prepare_inputs_for_generation(self: StockCausalLM, input_ids: Tensor, **kwargs: Any) -> dict[str, Any]:
        cached = 0 if kwargs.get(CACHE) is None else int(kwargs[CACHE].get_seq_length())
        unread = kwargs.get("next_sequence_length") or input_ids.shape[1]
        if cached and self._is_cache_stale(cached, unread, kwargs.get("position_ids")):
            if input_ids.shape[1] < cached + unread:
                raise InputError("RoPE changes at this length, so all tokens are read again. Give them as input_ids.")
            kwargs |= {CACHE: None, "next_sequence_length": None}
        return stock.prepare_inputs_for_generation(self, input_ids, **kwargs)

    overrides = {"forward": forward, "prepare_inputs_for_generation": prepare_inputs_for_generation}
    return overrides | {"config_class": stock.config_class}


def adopt(model: PreTrainedModel, finish: Finish) -> StockCausalLM:
    """Give this very model our attention, tiled MLPs, our loss and our way of saving. The probe finds `finish`."""
    adopt_config(model.config)
    model.set_attn_implementation(attention.NAME)
    model.__class__, model.finish = subclass(type(model), (StockCausalLM, type(model)), _members), finish
    if hasattr(model, "_old_forward"):  # accelerate has wrapped the stock method, to move tensors between devices
        model._old_forward = type(model).forward.__get__(model)
    tile_mlps(model)
    rotary.watch_rope(model.base_model)
    model.base_model.register_forward_pre_hook(_prepare_pass, with_kwargs=True)  # TRL calls the decoder by itself
    model.base_model.register_forward_hook(_end_pass, always_call=True)
    return model


@torch.compiler.disable
def _end_pass(*_: object) -> None:
    attention.DOCUMENTS.set(None)
    attention.ATTEND.set(None)


@torch.compiler.disable
def _prepare_pass(
    decoder: PreTrainedModel, args: tuple[object, ...], kwargs: dict[str, Any]
) -> tuple[tuple[()], dict[str, Any]]:
    """Bring RoPE up to date, and tell RoPE and the masks where documents begin."""
    rotary.follow_config(decoder)
    inputs = by_name(decoder.forward, args, kwargs)
    if attend := inputs.pop("attend", None):
        attention.ATTEND.set(attend)
    tokens = inputs.get("input_ids") if inputs.get("inputs_embeds") is None else inputs["inputs_embeds"]
    mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
    if tokens is None or isinstance(mask, dict | attention.Visible):  # `generate` has prepared the masks
        return (), inputs
    if positions is not None and positions.ndim == 3:  # one row of positions for each axis of an image
        positions = positions[0]
    layout = read_layout(tokens, mask, positions, inputs.pop("seq_idx", None), inputs.get("cu_seq_lens_q"))
    if (starts := layout.segments.starts) is not None:
        if any(inputs.get(name) is not None for name in CACHE_NAMES):
            raise InputError("A row of several documents takes no cache in a stock class, which would join them.")
        if decoder.config._attn_implementation != attention.NAME:
            raise InputError(f"A row of several documents needs the attn_implementation {attention.NAME!r}.")
        attention.DOCUMENTS.set(layout.restore(starts.cumsum(1)))
        inputs |= {"position_ids": layout.restore(layout.positions), "use_cache": False}
    elif positions is None and mask is not None:  # as in `generate`, padding takes no position
        real = mask.to(tokens.device) != 0
        inputs["position_ids"] = ((real.cumsum(1) - 1) * real)[:, -tokens.shape[1] :]
    return (), inputs
