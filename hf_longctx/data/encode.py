"""Turns examples into token ids and labels. A control token's spelling inside a user's text stays text."""

import array
import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from hf_longctx.data.chats import adapting
from hf_longctx.data.chats.inline_results import Span
from hf_longctx.data.chats.template import Template
from hf_longctx.data.shapes import Asked, Chat, Completion, Preference, Text, Tokens
from hf_longctx.data.tokenise import WINDOW, Placed, joined, placed_tokens, windows
from hf_longctx.messages import InputError
from hf_longctx.ops.logprobs import IGNORE

_PLAIN = {"split_special_tokens": True, "return_attention_mask": False, "verbose": False}
_GAP = "\ufdd1"  # a noncharacter
_PRIVATE = 0x10FF00  # the end of the last private-use plane


class Encoder:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, may_omit: bool = False) -> None:
        self.tokenizer, self.size = tokenizer, len(tokenizer)
        self.may_omit = may_omit  # reasoning and remarks that the chat template has no place for
        self.notes: set[str] = set()  # what the examples lost or had changed; whoever reports them clears them
        self.end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        added = tokenizer.added_tokens_decoder.items()
        self._control = {i: t.content for i, t in added if t.special or i in tokenizer.all_special_ids}
        spellings = sorted(self._control.values(), key=len, reverse=True)
        self._spelling = re.compile("|".join(map(re.escape, spellings)) or "(?!)")
        # On its way through the template, a spelling's first character is swapped for a private one.
        self._hidden = {first: chr(_PRIVATE + n) for n, first in enumerate(sorted({s[0] for s in spellings}))}
        self._shown = {ord(private): first for first, private in self._hidden.items()}

    @functools.cached_property
    def template(self) -> Template:
        return Template(self.tokenizer, self._spelling, self.notes)

    def plain(self, text: str) -> list[int]:
        """Tokenise a text without a start or an end token."""
        return self.plain_texts([text])[0]

    def plain_texts(self, texts: list[str]) -> list[list[int]]:
        short = [text for text in texts if len(text) <= WINDOW]  # these are tokenised together, on all cores
        rows = iter(self.tokenizer(short, add_special_tokens=False, **_PLAIN)["input_ids"] if short else [])
        return [next(rows) if len(text) <= WINDOW else self._ids(windows(self.tokenizer, text)) for text in texts]

    def count(self, text: str, most: int) -> int:
        """Count the tokens of `plain(text)`, but stop soon after `most`. It tells quickly that a text is too long."""
        total = 0
        for window in windows(self.tokenizer, text):
            total += len(window.ids)
            if total > most:
                break
        return total

    def begins(self, text: str) -> Sequence[int]:
        """Where each token of `plain(text)` begins."""
        found = array.array("q")
        for window in windows(self.tokenizer, text):
            found.extend(window.offsets[:, 0].tolist())
        return found

    def texts(self, texts: list[str]) -> list[list[int]]:
        """Tokenise documents, and close each with the end token."""
        rows = self.plain_texts(texts)
        for ids in rows:
            ids[:0] = self._opening
            ids += self.end
        return rows

    @functools.cached_property
    def _opening(self) -> list[int]:
        """What the tokenizer puts before a text, such as a start token."""
        framed, bare = self.tokenizer("a", **_PLAIN)["input_ids"], self.plain("a")
        return framed[: next(at for at in range(len(framed) + 1) if framed[at : at + len(bare)] == bare)]

    @functools.cached_property
    def _shared_ids(self) -> np.ndarray:
        """One Python object for each id. In a list of these, a token takes 8 bytes, not 40."""
        return np.arange(max(self.tokenizer.get_vocab().values()) + 1).astype(object)

    def _ids(self, parts: Iterable[Placed]) -> list[int]:
        ids: list[int] = []
        for part in parts:
            ids += self._shared_ids[part.ids].tolist()
        return ids

    def run_on(self, ids: Sequence[int]) -> list[int]:
        """Join documents that lie end to end into one text, by putting a line break for each start or end token.

        Models learn to ignore what lies before those tokens, and so recall little across them.
        """
        boundaries, line_break = {self.tokenizer.bos_token_id, *self.end}, self.plain("\n")
        if not line_break:  # the tokenizer drops white space
            return list(ids)
        return [line_break[-1] if token in boundaries else token for token in ids]

    def is_formatted(self, text: str) -> bool:
        """Whether a text's spellings of control tokens are meant as such: it begins or ends with one.

        So does a chat that a template has written out. A text that merely speaks of control tokens does not.
        """
        spellings = tuple(self._control.values())
        return text.lstrip().startswith(spellings) or text.rstrip().endswith(spellings)

    def prompt(self, text: str, chat: bool) -> list[int]:
        """Tokenise a text for a model to continue or, with `chat`, to answer as a user's turn."""
        if chat:
            return self.chat_prompt([text])
        return self._opening + self.plain(text)

    def chat_prompt(self, said: list[str]) -> list[int]:
        """Tokenise a chat for a model to answer. The user has spoken first and last."""
        turns = [{"role": role, "content": text} for role, text in zip(itertools.cycle(("user", "assistant")), said)]
        return self._ids(self._chat_tokens(self.template.prompt(Chat(self._hide(turns)))))

    def frame(self, before: str, after: str, chat: bool, lead_in: str | None = None) -> tuple[list[int], list[int]]:
        """The tokens of a prompt on either side of a text that is tokenised apart.

        With a `lead_in`, which may be empty, the prompt ends with those first words of the final answer. Any reasoning
        that the chat template opens is closed by then.
        """
        if not chat:
            return self.prompt(before, chat), self.plain(after + (lead_in or ""))
        turns = [{"role": "user", "content": before + _GAP + after}]
        if lead_in is None:
            text = self.template.prompt(Chat(self._hide(turns)))
        else:
            text = self.template.text(Chat(self._hide([*turns, {"role": "assistant", "content": lead_in + _GAP}])))
        head, tail, *_ = text.split(_GAP)
        return self._ids(self._chat_tokens(head)), self._ids(self._chat_tokens(tail))

    def rounds(self, chat: Chat) -> list[Chat]:
        """The chats that together teach all of this one. It is itself, unless the template hides earlier reasoning."""
        if cuts := self.template.cuts(Chat(*self._hide(list(chat)))):
            self.notes.add("the chat template hides earlier reasoning or remarks, so each round becomes a document")
        return adapting.rounds(chat, cuts)

    def encode(self, example: Text | Tokens | Completion | Chat | Asked) -> Tokens:
        if isinstance(example, Asked):
            laid_out = example.laid_out(chat=bool(self.tokenizer.chat_template))
            return self.encode(laid_out) if isinstance(laid_out, Chat) else self._completion(laid_out, control=False)
        if isinstance(example, Tokens):
            if any(not 0 <= i < self.size for i in set(example.input_ids) | (set(example.labels) - {IGNORE})):
                raise InputError(f"a token or label lies outside the tokenizer's {self.size:,} ids.")
            return example
        if isinstance(example, Chat):
            text, spans = self.template.write(Chat(*self._hide(list(example))), self.may_omit)
            return _labelled(joined(list(self._chat_tokens(text))), spans)
        if isinstance(example, Completion):
            return self._completion(example, control=self.is_formatted("".join(example)))
        if self.is_formatted(example.text):
            ids = self._completion(Completion("", example.text), control=True).input_ids
        else:
            ids = self.texts([example.text])[0]
        return Tokens(ids, ids)

    def _completion(self, example: Completion, control: bool) -> Tokens:
        """Tokenise both parts as one text, since a prompt's own tokens need not be a prefix of it."""
        whole = example.prompt + example.completion
        ids, labels = _labelled(placed_tokens(self.tokenizer, whole, control), [(len(example.prompt), len(whole))])
        opening, end = self._opening, self.end
        if control:  # the text may have either already
            self.notes.add("the text begins or ends with a control token, so it is read as formatted already")
            opening = [] if ids[: len(opening)] == opening else opening
            end = [] if example.completion.rstrip().endswith(tuple(self._control.values())) else end
        return Tokens(opening + ids + end, [IGNORE] * len(opening) + labels + end)

    def pair(self, example: Preference) -> dict[str, list[int]]:
        """Tokenise a preference into the columns of TRL's DPO. The prompt is what precedes both answers."""
        chosen, rejected = map(self.encode, example)
        columns = zip(*chosen, *rejected)
        shared = sum(1 for _ in itertools.takewhile(lambda c: c[0] == c[2] and c[1] == c[3] == IGNORE, columns))
        sides = {"prompt_ids": chosen.input_ids[:shared]}
        for name, (ids, labels) in {"chosen_ids": chosen, "rejected_ids": rejected}.items():
            sides[name] = ids[shared : max((i + 1 for i, label in enumerate(labels) if label != IGNORE), default=0)]
        if not all(sides.values()):
            raise InputError("a pair needs a prompt, and an answer on each side.")
        return sides

    def _hide(self, value: Any) -> Any:
        """Disguise each spelling of a control token in the strings of a chat, at any depth."""
        if isinstance(value, dict):
            return {self._hide(key): self._hide(part) for key, part in value.items()}
        if isinstance(value, list):
            return [self._hide(part) for part in value]
        while isinstance(value, str) and self._spelling.search(value):
            value = self._spelling.sub(lambda found: self._hidden[found[0][0]] + found[0][1:], value)
        return value

    def _chat_tokens(self, text: str) -> Iterator[Placed]:
        """Tokenise a rendered chat. A stretch in which a user spelt a control token is tokenised again as text."""
        shown = text.translate(self._shown)
        if shown == text:
            yield from windows(self.tokenizer, text, control=True)
            return
        ids, offsets = placed_tokens(self.tokenizer, shown, control=True)
        is_control = np.isin(ids, list(self._control))
        places: list[int] = np.flatnonzero(is_control).tolist()
        real = [at for at in places if self._control[ids[at]] in text[slice(*offsets[at])]]
        for before, after in itertools.pairwise([-1, *real, len(ids)]):
            stretch = slice(before + 1, after)
            if is_control[stretch].any():
                begin = offsets[before, 1] if before >= 0 else 0
                end = offsets[after, 0] if after < len(ids) else len(text)
                again = placed_tokens(self.tokenizer, shown[begin:end])
                yield Placed(again.ids, again.offsets + begin)
            else:
                yield Placed(ids[stretch], offsets[stretch])
            yield Placed(ids[after : after + 1], offsets[after : after + 1])


def _labelled(tokens: Placed, spans: list[Span]) -> Tokens:
    """Label each token of which any part lies in a span. Some tokenizers give a space no width."""
    begins, ends = tokens.offsets.T
    first, last = np.array([*spans, (1 << 62, 0)]).T
    nearest = np.searchsorted(last[:-1], begins - (begins == ends), side="right")
    return Tokens(tokens.ids.tolist(), np.where(ends > first[nearest], tokens.ids, IGNORE).tolist())
