"""The language-model head of the decoder and the hybrid."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import MODEL_MAPPING, CompileConfig
from transformers.cache_utils import Cache
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.utils import can_return_tuple

from hf_longctx.compat import CACHE
from hf_longctx.messages import InputError
from hf_longctx.models import long_rows
from hf_longctx.models.backbone import BaseModel
from hf_longctx.models.config import BackboneConfig, LongCtxConfig, LongCtxHybridConfig
from hf_longctx.models.decoding import graphed
from hf_longctx.models.decoding.generation import LongCtxGenerationMixin
from hf_longctx.models.rope import rope_lengths
from hf_longctx.ops.linear import project
from hf_longctx.ops.logprobs import IGNORE, token_logprobs
from hf_longctx.segments import read_layout


class CausalLM(BaseModel, LongCtxGenerationMixin):
    _tied_weights_keys: ClassVar = {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: BackboneConfig) -> None:
        super().__init__(config)
        self.model = MODEL_MAPPING[type(config)](config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        *,
        cache: Cache | None = None,
        seq_idx: Tensor | None = None,
        cu_seq_lens_q: Tensor | None = None,
        prompt_lengths: Tensor | None = None,
        skip_logits: bool | None = None,
        chunk_size: int | None = None,
        carried_state: long_rows.CarriedState | None = None,
        sequence_group: torch.distributed.ProcessGroup | None = None,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        """Compute the logits and the loss. The first arguments are the backbone's.

        The loss is the mean over predicted tokens, or their sum over `num_items_in_batch` if that is given. It
        never builds full logits. `skip_logits` leaves them out of the output too, which is the default when
        training with labels.

        With labels, three arguments change how a row is read, and the output is then the loss alone. `chunk_size`
        reads it that many tokens at a time, `carried_state` starts its recurrent layers where the last row ended, and
        `sequence_group` shares it among ranks that are all given the same batch. docs/guides/scale.md has more.
        """
        boundaries = attention_mask, position_ids, seq_idx, cu_seq_lens_q
        targets = kwargs.get("shift_labels")
        if targets is None and labels is not None:
            targets = next_labels(labels, *boundaries)
        tokens = input_ids if inputs_embeds is None else inputs_embeds
        if targets is not None and tokens is not None and targets.shape != tokens.shape[:2]:
            raise ValueError(f"The labels are {tuple(targets.shape)}, but the input is {tuple(tokens.shape[:2])}.")
        count = kwargs.get("num_items_in_batch")

        if any(option is not None for option in (chunk_size, carried_state, sequence_group)):
            if input_ids is None or targets is None or cache is not None or past_key_values is not None:
                raise InputError("chunk_size, carried_state and sequence_group need input_ids, labels and no cache.")
            if self.config.num_experts and (self.config.balance_experts or kwargs.get("balance_experts")):
                raise InputError(
                    "The experts' balancing loss needs whole rows, so it goes with none of chunk_size, carried_state "
                    "and sequence_group. Set balance_experts to false in the model's config."
                )
            layout = read_layout(input_ids, *boundaries)
            if carried_state is not None and layout.segments.lengths is not None:
                raise InputError("A carried state needs rows without padding. Use PackingCollator.")
            per_token = layout.positions, layout.segments.starts, rope_lengths(self.config, layout, None, None)
            rows = long_rows.Rows(layout.arrange(input_ids), layout.arrange(targets), *per_token)
            if sequence_group is None:
                size = input_ids.shape[1] if chunk_size is None else chunk_size
                total = long_rows.in_chunks(self.model, self._score, rows, size, carried_state)
            elif chunk_size is None and carried_state is None:
                total = long_rows.across_ranks(self.model, self._score, rows, sequence_group)
            else:
                raise InputError("sequence_group goes with neither chunk_size nor carried_state.")
            return CausalLMOutputWithPast(loss=mean_loss(total, targets, count))

        kwargs |= {"seq_idx": seq_idx, "cu_seq_lens_q": cu_seq_lens_q, "prompt_lengths": prompt_lengths}
        if targets is None:
            kwargs["balance_experts"] = False
        arguments = input_ids, attention_mask, position_ids, past_key_values, inputs_embeds, use_cache
        outputs = self.model(*arguments, cache=cache, return_dict=True, **kwargs)
        hidden, logits = outputs.last_hidden_state, None
        loss = None if targets is None else mean_loss(self._score(hidden, outputs.router_loss, targets), targets, count)
        if not (self.training and loss is not None if skip_logits is None else skip_logits):
            kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
            logits = project(hidden[:, kept], self.lm_head)[0]
        return CausalLMOutputWithPast(
            loss=loss, logits=logits, hidden_states=outputs.hidden_states, **{CACHE: outputs.get(CACHE)}
        )

    def _score(self, hidden: Tensor, router_loss: Tensor | None, targets: Tensor) -> Tensor:
        """Sum, over the tokens that predict a target, its log-probability less the routers' loss."""
        total = token_logprobs(hidden, self.lm_head, targets, self.config.vocab_size).sum()
        return total if router_loss is None else total - router_loss.masked_fill(targets == IGNORE, 0).sum()

    def get_compiled_call(self, compile_config: CompileConfig | None) -> Callable[..., CausalLMOutputWithPast]:
        """What `generate` decodes with on the static cache. Capturing a CUDA graph spares the wait for a compiler."""
        if compile_config is not None:
            return super().get_compiled_call(compile_config)
        return graphed.GraphedSteps(self) if graphed.can_capture(self) else self.__call__


def mean_loss(logprob: Tensor, targets: Tensor, count: Tensor | int | None) -> Tensor:
    count = (targets != IGNORE).sum() if count is None else torch.as_tensor(count)
    return -logprob / count.to(logprob.device).clamp(min=1e-9)  # nothing to predict is a loss of 0


def next_labels(labels: Tensor, *boundaries: Tensor | None) -> Tensor:
    """Each token's target: the label of the next real token, if that is in the same document."""
    layout = read_layout(labels, *boundaries)
    labels = layout.arrange(labels.long())
    for unpredictable in (layout.segments.starts, layout.segments.padding()):
        if unpredictable is not None:
            labels = labels.masked_fill(unpredictable, IGNORE)
    return layout.restore(F.pad(labels[:, 1:], (0, 1), value=IGNORE))


class LongCtxForCausalLM(CausalLM):
    config: LongCtxConfig


class LongCtxHybridForCausalLM(CausalLM):
    config: LongCtxHybridConfig
