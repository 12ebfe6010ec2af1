"""Adapts transformers' `generate` to our caches. It overrides private methods, and the tests hold it to stock."""

from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, MaxLengthCriteria, StoppingCriteriaList
from transformers.cache_utils import Cache
from transformers.generation.configuration_utils import GenerationMode
from transformers.modeling_outputs import CausalLMOutputWithPast

from hf_longctx.compat import CACHE, CACHE_NAMES
from hf_longctx.messages import InputError
from hf_longctx.models.config import BackboneConfig
from hf_longctx.models.decoding.cache import reorder_beams
from hf_longctx.models.decoding.static_cache import StaticStateCache

_OWN_MODES = ("greedy_search", "sample", "beam_search", "beam_sample", "assisted_generation")


class LongCtxGenerationMixin(GenerationMixin):
    config: BackboneConfig

    def generate(self, *args: object, **kwargs: object) -> Any:
        """transformers' `generate`, with the cache under either of its names."""
        _check_cache(kwargs.get("cache_implementation"))  # transformers acts on "paged" before it checks anything
        for name in CACHE_NAMES:
            if name in kwargs:
                kwargs[CACHE] = kwargs.pop(name)
        return super().generate(*args, **kwargs)

    def _get_deprecated_gen_repo(self, mode: GenerationMode, *_: object) -> None:
        """Refuse the modes whose code transformers fetches from the Hub. It was written for the stock caches."""
        if mode not in _OWN_MODES:
            raise InputError(f"Decoding by {mode.value} is not supported. Use it on the result of to_stock(model).")

    def _validate_generation_mode(self, mode: GenerationMode, config: GenerationConfig, *args: object) -> None:
        _check_cache(config.cache_implementation)
        if config.use_mtp or config.speculation_type:
            raise InputError("use_mtp and speculation_type are not supported: these models have no layers for them.")
        if config.prefill_chunk_size is not None and config.prefill_chunk_size < 0:
            raise InputError(f"prefill_chunk_size must be positive, not {config.prefill_chunk_size}.")
        rolls_back = mode == GenerationMode.ASSISTED_GENERATION or config.is_assistant
        if rolls_back and (obstacle := _rollback_obstacle(self.config, config)):
            raise InputError(f"Assisted and prompt-lookup decoding roll the cache back, which {obstacle} rules out.")
        super()._validate_generation_mode(mode, config, *args)

    def _prepare_static_cache(self, *, max_cache_len: int, **_: object) -> StaticStateCache:
        return StaticStateCache(self.config, max_cache_len)

    def create_masks_for_generate(
        self, attention_mask: Tensor | None, inputs_embeds: Tensor, **_: object
    ) -> Tensor | None:
        """The static cache's mask: only the new tokens' columns, so that every step has the same shape."""
        if attention_mask is None:
            return None
        return attention_mask[:, -inputs_embeds.shape[1] :].clone(memory_format=torch.contiguous_format)

    def _get_stopping_criteria(self, *args: object, **kwargs: object) -> StoppingCriteriaList:
        """Make transformers warn past the length that the model can read, and not past `max_position_embeddings`."""
        criteria = super()._get_stopping_criteria(*args, **kwargs)
        for criterion in criteria:
            if isinstance(criterion, MaxLengthCriteria):
                criterion.max_position_embeddings = self.config.length_limit
        return criteria

    def _reorder_cache(self, cache: Cache, beams: Tensor) -> Cache:
        """A step of beam search. The beams share their prompt and most of their answers, so little has to move."""
        if isinstance(cache, StaticStateCache):
            cache.reorder_cache(beams)
        elif cache is not None:
            cache.common_columns = reorder_beams(cache, beams, getattr(cache, "common_columns", None))
        return cache

    def _prefill(
        self,
        input_ids: Tensor,
        generation_config: GenerationConfig,
        model_kwargs: dict,
        is_first_iteration: bool = True,
    ) -> CausalLMOutputWithPast:
        """Read the part of the prompt that the cache has not seen, in chunks if asked.

        Unlike transformers' own, this takes chunks together with a reused prefix or with embeddings, and gives each
        chunk its own part of the mask, so that the time stays linear in the length of the prompt.
        """
        cache, mask, positions = (model_kwargs.get(name) for name in (CACHE, "attention_mask", "position_ids"))
        if cache is not None:
            cache.common_columns = None  # an earlier search may have left it, and others may hold its tensors now
        embedded = is_first_iteration and model_kwargs.get("inputs_embeds") is not None
        prompt = model_kwargs["inputs_embeds"] if embedded else input_ids
        if self.config.rope_fixed_up_to is not None and positions is not None:
            model_kwargs.setdefault("prompt_lengths", (positions[:, -1] + 1).expand(len(prompt)))

        # The prompt repeats the cached prefix, unless a longer mask shows that it only follows it.
        total = max(t.shape[1] for t in (prompt, mask, positions) if t is not None)
        unread = total - (0 if cache is None else int(cache.get_seq_length()))
        if not 0 < unread <= prompt.shape[1]:
            raise InputError("The prompt must hold the cached tokens and at least one more.")
        size = generation_config.prefill_chunk_size or unread
        if cache is None and size < unread:
            raise InputError("prefill_chunk_size needs use_cache=True.")

        for begin in range(-unread, 0, size):
            part = slice(begin, begin + size if begin + size < 0 else None)  # counted from the end
            pieces = {"attention_mask": mask, "position_ids": positions, "inputs_embeds": prompt if embedded else None}
            chunk = model_kwargs | {name: whole[:, part] for name, whole in pieces.items() if whole is not None}
            ids = input_ids if embedded else input_ids[:, part]
            inputs = self.prepare_inputs_for_generation(ids, is_first_iteration=is_first_iteration, **chunk)
            outputs = self(**inputs, return_dict=True)
        if isinstance(cache, StaticStateCache):
            cache.fix(generation_config.max_length - input_ids.shape[1])
        return outputs


def _check_cache(name: object) -> None:
    if name not in (None, "dynamic", "dynamic_full", "static"):
        raise InputError(f"cache_implementation={name!r} is not supported. Use 'static', or leave it unset.")


def _rollback_obstacle(config: BackboneConfig, generation: GenerationConfig) -> str | None:
    if generation.cache_implementation == "static":
        return "a static cache"
    if config.rope_fixed_up_to is not None:
        return "RoPE that depends on length"
    return next(filter(None, (spec.mixer.rollback_obstacle() for spec in config.layer_specs())), None)
