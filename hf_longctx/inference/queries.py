"""Puts many queries to a model about one text. The text is read once, and each query is answered as if alone."""

import itertools
from collections.abc import Sequence
from copy import deepcopy
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.cache_utils import Cache, DynamicLayer, DynamicSlidingWindowLayer

from hf_longctx.compat import CACHE
from hf_longctx.data.encode import Encoder
from hf_longctx.inference.answer import complete, stop_tokens
from hf_longctx.inference.branches import Branches, Trunk
from hf_longctx.models.decoder import Decoder, head_inputs

_BATCH = 48  # queries


class Query(NamedTuple):
    """Tokens that follow the text. The model writes on from them, or else its guesses of their last ones are scored."""

    ids: list[int]
    new_tokens: int = 0  # the most that it writes
    scored: int = 0

    @property
    def size(self) -> int:
        return len(self.ids) + self.new_tokens


class Reply(NamedTuple):
    written: list[int]
    losses: list[float]  # of the scored tokens
    guessed: list[bool]  # whether each was the model's first choice


def ask(model: PreTrainedModel, encoder: Encoder, text: list[int], queries: Sequence[Query]) -> list[Reply]:
    """Answer each query about the text. Writing is greedy, and ends with a stop token."""
    decoder = Decoder(model)
    has_prompt = decoder.has_adapter and model.active_peft_config.is_prompt_learning  # it lies before the tokens
    shares = len(queries) > 1 and len(text) > 0 and not has_prompt and not _rope_changes(decoder, len(text), queries)
    if shares and decoder.supports("layers") and model.config.rope_fixed_up_to is None:
        return _in_batches(decoder, encoder, text, queries)
    cache = _read(model, text) if shares else None
    return [_alone(decoder, encoder, text, query, cache) for query in queries]


def _rope_changes(decoder: Decoder, read: int, queries: Sequence[Query]) -> bool:
    """Whether a query may take the model to a length that has other frequencies, under which the cache is stale."""
    config, longest = decoder.config.get_text_config(), read + max(query.size for query in queries)
    parameters = getattr(config, "rope_parameters", None) or {}
    ropes = [rope for rope in parameters.values() if isinstance(rope, dict)] or [parameters]  # by type of layer
    for rope in ropes:
        limit = rope.get("original_max_position_embeddings") or getattr(config, "max_position_embeddings", 0)
        if rope.get("rope_type") == "dynamic" and longest > limit:
            return True
        if rope.get("rope_type") == "longrope" and read <= limit < longest:
            return True
    return False


def _in_batches(decoder: Decoder, encoder: Encoder, text: list[int], queries: Sequence[Query]) -> list[Reply]:
    trunk = Trunk(decoder.backbone, text, room=max(query.size for query in queries))
    stops = {*stop_tokens(decoder.model), *encoder.end}

    def group_of(number: int) -> tuple[bool, int]:
        """Queries of one group have similar lengths, so their batch has little padding."""
        return queries[number].scored > 0, len(queries[number].ids).bit_length() // 2

    replies: dict[int, Reply] = {}
    for (is_scored, _), group in itertools.groupby(sorted(range(len(queries)), key=group_of), group_of):
        while numbers := list(itertools.islice(group, _BATCH)):
            batch, branches = [queries[number] for number in numbers], Branches(trunk, len(numbers))
            states = branches.extend([query.ids for query in batch])
            if is_scored:
                found = [_scored(decoder, hidden, query) for hidden, query in zip(states, batch)]
            else:
                found = _written(decoder, branches, states, batch, stops)
            replies.update(zip(numbers, found))
    return [replies[number] for number in range(len(queries))]


def _written(
    decoder: Decoder, branches: Branches, states: list[Tensor], queries: list[Query], stops: set[int]
) -> list[Reply]:
    """Decode all branches greedily. One that has finished leaves the batch."""
    replies = [Reply([], [], []) for _ in queries]
    active = [(reply.written, query.new_tokens) for reply, query in zip(replies, queries)]
    while True:
        tokens = decoder.logits(torch.stack([hidden[-1] for hidden in states])).argmax(1).tolist()
        for (written, _), token in zip(active, tokens):
            written.append(token)
        going = [row for row, (written, most) in enumerate(active) if len(written) < most and written[-1] not in stops]
        if not going:
            return replies
        branches.keep(going)
        active = [active[row] for row in going]
        states = branches.extend([written[-1:] for written, _ in active])


def _scored(decoder: Decoder, hidden: Tensor, query: Query) -> Reply:
    """`hidden` ends with the states of the query's tokens."""
    logprobs = decoder.logits(hidden[-query.scored - 1 : -1]).log_softmax(1)
    targets = torch.tensor(query.ids[-query.scored :], device=logprobs.device)
    losses = -logprobs.gather(1, targets[:, None])[:, 0]
    return Reply([], losses.tolist(), (logprobs.argmax(1) == targets).tolist())


def _read(model: PreTrainedModel, text: list[int]) -> Cache | None:
    """Return the text's cache, or None for a foreign recurrent model, which may not go on from one rightly."""
    with head_inputs(model):
        cache = model(input_ids=torch.tensor([text], device=model.device), use_cache=True).get(CACHE)
    if not isinstance(cache, Cache):
        return None
    only_attends = all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in cache.layers)
    return cache if only_attends or Decoder(model).supports("prefix_cache") else None


def _alone(decoder: Decoder, encoder: Encoder, text: list[int], query: Query, cache: Cache | None) -> Reply:
    """Answer from a copy of the cache, or without one read the text again."""
    model, prompt = decoder.model, text + query.ids
    own = deepcopy(cache)
    if not query.scored:
        options = {} if own is None else {"past_key_values": own, "cache_implementation": None}
        return Reply(complete(model, encoder, prompt, query.new_tokens, use_cache=True, **options), [], [])
    batch = {"input_ids": torch.tensor([prompt if own is None else query.ids], device=model.device)}
    hidden = decoder.hidden(batch if own is None else batch | {CACHE: own, "use_cache": True})
    return _scored(decoder, hidden[0], query)
