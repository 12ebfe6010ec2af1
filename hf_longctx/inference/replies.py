"""Finds the answer in what a model wrote: after its reasoning, and before any question that it makes up."""

import re
from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

# A model without a chat template goes on with the pattern of its prompt.
NEXT_QUESTION = re.compile(r"(?:\n[ \t]*(?:Q\d*|Question(?: \d+)?)|\sQuestion) ?:")

# What begins and what ends the reasoning, in the families that we know of.
_REASONING = {
    "<think>": "</think>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|channel>": "<channel|>",  # Gemma 4
    "<|channel|>": "<|channel|>final<|message|>",  # gpt-oss, whose answer is one of its channels
}
_PROMPT_END = 12  # tokens, which hold any of those marks


def without_reasoning(text: str) -> str:
    """Return what follows the reasoning, which the prompt may have begun. Reasoning that was cut off leaves nothing."""
    for end in _REASONING.values():
        if end in text:
            return text.partition(end)[2].lstrip()
    return "" if text.lstrip().startswith(tuple(_REASONING)) else text


def answer_text(tokenizer: PreTrainedTokenizerBase, prompt: Sequence[int], new: Sequence[int]) -> str:
    """Decode the tokens that a model wrote after `prompt`, without its reasoning and without control tokens."""
    as_written = {"clean_up_tokenization_spaces": False}
    prompt_end = tokenizer.decode(prompt[-_PROMPT_END:], **as_written).rstrip()
    begun = next((begin for begin in _REASONING if prompt_end.endswith(begin)), "")
    written = begun + tokenizer.decode(new, **as_written)  # the marks may be control tokens
    answer = without_reasoning(written)
    if answer == written:
        return tokenizer.decode(new, skip_special_tokens=True, **as_written)
    for token in tokenizer.added_tokens_decoder.values():
        if token.special:
            answer = answer.replace(token.content, "")
    return answer


def before_next_question(text: str) -> str:
    found = NEXT_QUESTION.search(text)
    return text[: found.start()].rstrip() if found else text
