"""Reads a long text once, and answers any number of questions from its cache."""

from collections.abc import Sequence
from copy import deepcopy
from typing import TypedDict

from transformers import DynamicCache, PreTrainedModel, PreTrainedTokenizerBase

from hf_longctx.data.encode import Encoder
from hf_longctx.inference.answer import Exchange, check_fits, complete, fits, question_prompt
from hf_longctx.inference.baselines import STRATEGIES, Question
from hf_longctx.inference.reader import Reader
from hf_longctx.messages import InputError, check_known, logger
from hf_longctx.models.config import BackboneConfig
from hf_longctx.models.stock.config import StockConfig

_SEAM = 8  # tokens before the question that are not cached, since a question may merge with them


class Reply(TypedDict):
    question: str
    answer: str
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
        if not isinstance(model.config, BackboneConfig | StockConfig):
            raise InputError(f"OpenText cannot use a {type(model).__name__}. Convert it with from_checkpoint.")
        check_known("strategy", [strategy], STRATEGIES)
        self.model, self.encoder, self.text, self.strategy = model, Encoder(tokenizer), text, strategy
        self.chat = bool(tokenizer.chat_template) if chat is None else chat
        self._reading = {"prefill_chunk_size": chunk_size, "use_cache": True}
        self._prefix = self._shared_tokens() if keep else []
        self._cache: DynamicCache | None = None

    def ask(
        self, question: str, *, earlier: Sequence[Exchange] = (), max_new_tokens: int = 128, **options: object
    ) -> Reply:
        """Answer a question, which follows the `earlier` pairs of a question and its answer. Nothing is remembered.

        `options` go to `generate`. Without a `temperature` above 0, decoding is greedy.
        """
        prompt = question_prompt(self.encoder, self.text, question, self.chat, earlier)
        while earlier and not fits(self.model.config, len(prompt) + max_new_tokens):
            logger.warning(f"There is no room for the earlier question {earlier[0][0]!r}, so it is left out.")
            earlier = earlier[1:]
            prompt = question_prompt(self.encoder, self.text, question, self.chat, earlier)
        if self.strategy != "whole" and not fits(self.model.config, len(prompt) + max_new_tokens):
            return self._in_parts(question, max_new_tokens, options)
        check_fits(self.model.config, len(prompt) + max_new_tokens)

        cached, options = 0, self._reading | options
        if self._prefix and prompt[: len(self._prefix)] == self._prefix:  # a template may rewrite an earlier turn
            cached = 0 if self._cache is None else len(self._prefix)
            # Generating changes a cache, and a recurrent state cannot be rolled back.
            options |= {"past_key_values": deepcopy(self._read_once()), "cache_implementation": None}
        new = complete(self.model, self.encoder, prompt, max_new_tokens, **options)
        answer = self.encoder.tokenizer.decode(new, skip_special_tokens=True)
        return Reply(
            question=question, answer=answer, prompt_tokens=len(prompt), cached_tokens=cached, new_tokens=len(new)
        )

    def _shared_tokens(self) -> list[int]:
        """Return the tokens with which the prompt begins, whatever the question."""
        one, other = (question_prompt(self.encoder, self.text, question, self.chat) for question in "AB")
        shared = next((index for index, (a, b) in enumerate(zip(one, other)) if a != b), 0)
        return one[: max(shared - _SEAM, 0)]

    def _read_once(self) -> DynamicCache:
        if self._cache is None:
            cache = DynamicCache()  # the one token that is generated does not enter it
            complete(
                self.model,
                self.encoder,
                self._prefix,
                1,
                past_key_values=cache,
                cache_implementation=None,
                **self._reading,
            )
            self._cache = cache
        return self._cache

    def _in_parts(self, question: str, max_new_tokens: int, options: dict[str, object]) -> Reply:
        if not question or any(value for name, value in options.items() if name != "streamer"):
            raise InputError(f"The strategy {self.strategy} needs a question, and decodes only greedily.")
        reader = Reader(self.model, self.encoder.tokenizer, chat=self.chat)
        asked = Question.as_generate_asks(self.text, question, max_new_tokens, self.chat)
        found = STRATEGIES[self.strategy](reader, asked, self.model.config.length_limit)
        logger.warning(f"The text does not fit, so {self.strategy} answered. It left out {found.cut_tokens:,} tokens.")
        new = len(self.encoder.plain(found.text))
        return Reply(
            question=question, answer=found.text, prompt_tokens=found.prompt_tokens, cached_tokens=0, new_tokens=new
        )
