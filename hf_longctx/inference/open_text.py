"""Reads a long text once, and answers any number of questions from its cache."""

import functools
from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any, TypedDict

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel, PreTrainedTokenizerBase, StoppingCriteriaList

from hf_longctx.data.encode import Encoder
from hf_longctx.inference.answer import (
    Exchange,
    check_fits,
    check_text,
    complete,
    fits,
    question_prompt,
    stop_tokens,
)
from hf_longctx.inference.baselines import STRATEGIES, Question
from hf_longctx.inference.reader import Reader
from hf_longctx.inference.replies import NEXT_QUESTION, answer_text, before_next_question
from hf_longctx.messages import InputError, check_known, logger
from hf_longctx.models.decoder import Decoder, evaluating

# The tokens of an answer, if the user sets no limit. A chat model may reason first, and knows when to stop.
LEAST_ROOM, CHAT_ROOM = 128, 4096
_SEAM = 8  # tokens before the question that are not cached, since a question may merge with them


class Reply(TypedDict):
    question: str
    answer: str
    cut_off: bool  # the limit on new tokens came before the answer's end. If it came during reasoning, there is none.
    prompt_tokens: int
    cached_tokens: int  # of the prompt, which an earlier question had read
    new_tokens: int


class OpenText:
    """A text that one of our models reads at the first question, and does not read again.

    By default, questions go through the chat template if there is one. `strategy` names the baseline that answers if
    the text does not fit the model; with "whole", such a text is refused. With `keep=False` no cache is kept, which
    saves its copy if there is only one question.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        text: str,
        *,
        chat: bool | None = None,
        strategy: str = "whole",
        chunk_size: int = 2048,
        keep: bool = True,
    ) -> None:
        Decoder(model).require("prefix_cache", "OpenText")
        check_known("strategy", [strategy], STRATEGIES)
        self.model = model
        self.encoder = Encoder(tokenizer)
        self.text = text
        self.strategy = strategy
        self.chat = bool(tokenizer.chat_template) if chat is None else chat
        self._keep = keep
        self._reading = {"prefill_chunk_size": chunk_size, "use_cache": True}
        self._cache: DynamicCache | None = None

    def ask(
        self,
        question: str,
        *,
        earlier: Sequence[Exchange] = (),
        max_new_tokens: int | None = None,
        watch: Callable[[str], object] | None = None,
        **options: Any,
    ) -> Reply:
        """Answer a question, which follows the `earlier` pairs of a question and its answer. Nothing is remembered.

        The answer holds neither the model's reasoning nor any question that it goes on to make up. `watch` is called
        with the answer so far, after each token. `options` go to `generate`. Without a `temperature` above 0, decoding
        is greedy.
        """
        config, room = self.model.config, max_new_tokens or LEAST_ROOM
        if self.strategy == "whole":
            check_text(config, self.encoder, self.text)
        prompt = question_prompt(self.encoder, self.text, question, self.chat, earlier)
        while earlier and not fits(config, len(prompt) + room):
            logger.warning(f"There is no room for the earlier question {earlier[0][0]!r}, so it is left out.")
            earlier = earlier[1:]
            prompt = question_prompt(self.encoder, self.text, question, self.chat, earlier)
        if self.strategy != "whole" and not fits(config, len(prompt) + room):
            return self._in_parts(question, room, options)
        check_fits(config, len(prompt) + room)
        if self.chat and max_new_tokens is None:
            room = CHAT_ROOM if fits(config, len(prompt) + CHAT_ROOM) else config.length_limit - len(prompt)
        with evaluating(self.model):
            return self._at_once(question, prompt, room, watch, options)

    def _at_once(
        self,
        question: str,
        prompt: list[int],
        room: int,
        watch: Callable[[str], object] | None,
        options: dict[str, Any],
    ) -> Reply:
        tokenizer, may_run_on = self.encoder.tokenizer, bool(question) and not self.chat

        def written(new: list[int]) -> str:
            if question or self.chat:
                return answer_text(tokenizer, prompt, new)
            return tokenizer.decode(new, skip_special_tokens=True)  # a text that is continued keeps all

        def has_run_on(text: str) -> bool:
            return may_run_on and NEXT_QUESTION.search(text) is not None

        def after_each_token(ids: Tensor, *_: object, **__: object) -> Tensor:
            texts = [written(row) for row in ids[:, len(prompt) :].tolist()]
            if watch and not has_run_on(texts[0]):
                watch(texts[0])
            return torch.tensor([has_run_on(text) for text in texts], device=ids.device)

        cached, options = 0, self._reading | options
        if may_run_on or watch:
            options["stopping_criteria"] = StoppingCriteriaList(
                [*options.get("stopping_criteria", ()), after_each_token]
            )
        if self._prefix and prompt[: len(self._prefix)] == self._prefix:  # a template may rewrite an earlier turn
            cached = 0 if self._cache is None else len(self._prefix)
            # Generating changes a cache, and a recurrent state cannot be rolled back.
            options |= {"past_key_values": deepcopy(self._read_once()), "cache_implementation": None}

        new = complete(self.model, self.encoder, prompt, room, **options)
        text = written(new)
        has_ended = len(new) < room or new[-1] in stop_tokens(self.model) + self.encoder.end or has_run_on(text)
        return Reply(
            question=question,
            answer=before_next_question(text) if may_run_on else text,
            cut_off=not has_ended,
            prompt_tokens=len(prompt),
            cached_tokens=cached,
            new_tokens=len(new),
        )

    @functools.cached_property
    def _prefix(self) -> list[int]:
        """The tokens to cache: those with which the prompt begins, whatever the question."""
        if not self._keep:
            return []
        one, other = (question_prompt(self.encoder, self.text, question, self.chat) for question in "AB")
        shared = next((index for index, (a, b) in enumerate(zip(one, other)) if a != b), 0)
        return one[: max(shared - _SEAM, 0)]

    def _read_once(self) -> DynamicCache:
        if self._cache is None:
            cache = DynamicCache()  # the one token that is generated does not enter it
            options = self._reading | {"past_key_values": cache, "cache_implementation": None}
            complete(self.model, self.encoder, self._prefix, 1, **options)
            self._cache = cache
        return self._cache

    def _in_parts(self, question: str, room: int, options: dict[str, Any]) -> Reply:
        if not question or any(value for name, value in options.items() if name != "streamer"):
            raise InputError(f"The strategy {self.strategy} needs a question, and decodes only greedily.")
        reader = Reader(self.model, self.encoder.tokenizer, chat=self.chat)
        asked = Question.as_generate_asks(self.text, question, room, self.chat)
        found = STRATEGIES[self.strategy](reader, asked, self.model.config.length_limit)
        logger.warning(f"The text does not fit, so {self.strategy} answered. It left out {found.cut_tokens:,} tokens.")
        answer = found.text if self.chat else before_next_question(found.text)
        return Reply(
            question=question,
            answer=answer,
            cut_off=len(self.encoder.plain(answer)) >= room,
            prompt_tokens=found.prompt_tokens,
            cached_tokens=0,
            new_tokens=len(self.encoder.plain(found.text)),
        )
