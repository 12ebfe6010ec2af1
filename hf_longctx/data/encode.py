"""Turns examples into token ids and labels. The spelling of a control token inside a user's text stays text."""

import functools
import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from hf_longctx.data.chats.inline_results import Span
from hf_longctx.data.chats.template import Template
from hf_longctx.data.shapes import Asked, Chat, Completion, Preference, Text, Tokens
from hf_longctx.messages import InputError
from hf_longctx.ops.logprobs import IGNORE

_PLAIN = {"split_special_tokens": True, "return_attention_mask": False, "verbose": False}
_GAP = "\ufdd1"  # a noncharacter
_PRIVATE = 0x10FF00  # the end of the last private-use plane
# A tokenizer takes about 150 bytes a character, so a longer text is read in windows that overlap.
WINDOW, _OVERLAP = 1 << 19, 1 << 12


class Encoder:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer, self.size = tokenizer, len(tokenizer)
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
        return self.tokenizer(texts, add_special_tokens=False, **_PLAIN)["input_ids"]

    def begins(self, text: str) -> list[int]:
        """Where each token of `plain(text)` begins."""
        found = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, **_PLAIN)
        return [begin for begin, _ in found["offset_mapping"]]

    def texts(self, texts: list[str]) -> list[list[int]]:
        """Tokenise documents, and close each with the end token."""
        rows = self.tokenizer(texts, **_PLAIN)["input_ids"] if texts else []
        return [ids if ids[-1:] == self.end else ids + self.end for ids in rows]

    def long_text(self, text: str) -> list[int]:
        """The same ids as `texts` gives, in bounded memory. Tokens near a window's edge come from its neighbour."""
        framed, bare = self.texts(["a"])[0], self.plain("a")
        at = next(i for i in range(len(framed)) if framed[i : i + len(bare)] == bare)
        ids, shared = framed[:at], list(range(self.size))  # with one object for each id, a token takes 8 bytes, not 40
        start, done, size = 0, 0, WINDOW  # the window's beginning, and how far the tokens have been taken
        while done < len(text):
            window = text[start : start + size]
            found = self.tokenizer(window, add_special_tokens=False, return_offsets_mapping=True, **_PLAIN)
            begins = start + np.array([begin for begin, _ in found["offset_mapping"]], np.int64)
            if start + size >= len(text):
                end = len(text) + 1
            else:
                # Both the seam and the next window begin at a token, so that a long run is divided as before.
                edges = [begins[begins <= start + size - n * _OVERLAP].max(initial=start) for n in (1, 2)]
                if edges[1] <= done or edges[0] - edges[1] < _OVERLAP // 2:  # a token as long as the overlap
                    size *= 2
                    continue
                end, start = edges
            ids += [shared[i] for i in itertools.compress(found["input_ids"], (begins >= done) & (begins < end))]
            done, size = end, WINDOW
        ids += framed[at + len(bare) :]
        return ids

    def run_on(self, ids: Sequence[int]) -> list[int]:
        """Join documents that lie end to end into one text, by putting a line break for each start or end token.

        Models learn to ignore what lies before those tokens, and so recall little across them.
        """
        boundaries, line_break = {self.tokenizer.bos_token_id, *self.end}, self.plain("\n")
        if not line_break:  # the tokenizer drops white space
            return list(ids)
        return [line_break[-1] if token in boundaries else token for token in ids]

    def note_spellings(self, *texts: str) -> None:
        """Note it if a text spells a control token. It may be a chat that a template has formatted already."""
        if any(map(self._spelling.search, texts)):
            self.notes.add("text spells a control token, which is read as characters. Give a chat as messages")

    def prompt(self, text: str, chat: bool) -> list[int]:
        """Tokenise a text for a model to continue or, with `chat`, to answer as a user's turn."""
        if chat:
            return self.chat_prompt([text])
        ids = self.tokenizer(text, **_PLAIN)["input_ids"]
        return ids[:-1] if ids[-1:] == self.end else ids

    def chat_prompt(self, said: list[str]) -> list[int]:
        """Tokenise a chat for a model to answer. The user has spoken first and last."""
        turns = [{"role": role, "content": text} for role, text in zip(itertools.cycle(("user", "assistant")), said)]
        return self._tokenize(self.template.prompt(Chat(self._hide(turns))))[0]

    def frame(self, before: str, after: str, chat: bool) -> tuple[list[int], list[int]]:
        """The tokens of a prompt on either side of a text that is tokenised apart."""
        if not chat:
            return self.prompt(before, chat), self.plain(after)
        turn = {"role": "user", "content": before + _GAP + after}
        head, _, tail = self.template.prompt(Chat(self._hide([turn]))).partition(_GAP)
        return self._tokenize(head)[0], self._tokenize(tail)[0]

    def encode(self, example: Text | Tokens | Completion | Chat | Asked) -> Tokens:
        if isinstance(example, Asked):
            example = example.laid_out(chat=bool(self.tokenizer.chat_template))
        if isinstance(example, Tokens):
            if any(not 0 <= i < self.size for i in set(example.input_ids) | (set(example.labels) - {IGNORE})):
                raise InputError(f"a token or label lies outside the tokenizer's {self.size:,} ids.")
            return example
        if isinstance(example, Text):
            ids = self.texts([example.text])[0]
            return Tokens(ids, ids)
        if isinstance(example, Chat):
            text, spans = self.template.write(Chat(*self._hide(list(example))))
            return _labelled(*self._tokenize(text), spans)
        self.note_spellings(*example)
        # Tokenised as one text, since a prompt's own tokens need not be a prefix of it.
        whole = self.tokenizer(example.prompt + example.completion, return_offsets_mapping=True, **_PLAIN)
        answer = (len(example.prompt), len(example.prompt) + len(example.completion))
        ids, labels = _labelled(whole["input_ids"], whole["offset_mapping"], [answer])
        body = len(ids) - 1 if ids[-1:] == self.end else len(ids)
        return Tokens(ids[:body] + self.end, labels[:body] + self.end)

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

    def _tokenize(self, text: str) -> tuple[list[int], list[Span]]:
        """Tokenise a rendered chat. A stretch in which a user spelt a control token is tokenised again as text."""
        shown, options = text.translate(self._shown), {"add_special_tokens": False, "return_offsets_mapping": True}
        whole = self.tokenizer(shown, **options | _PLAIN | {"split_special_tokens": False})
        if shown == text:
            return whole["input_ids"], whole["offset_mapping"]

        def is_real(token: tuple[int, Span]) -> bool:
            return token[0] in self._control and self._control[token[0]] in text[slice(*token[1])]

        tokens, position = [], 0
        groups = [
            list(group) for _, group in itertools.groupby(zip(whole["input_ids"], whole["offset_mapping"]), is_real)
        ]
        for group, following in itertools.pairwise([*groups, [(0, (len(text), 0))]]):
            if not is_real(group[0]) and any(token in self._control for token, _ in group):
                again = self.tokenizer(shown[position : following[0][1][0]], **options | _PLAIN)
                group = [
                    (i, (b + position, e + position)) for i, (b, e) in zip(again["input_ids"], again["offset_mapping"])
                ]
            tokens += group
            position = group[-1][1][1]
        return [token for token, _ in tokens], [span for _, span in tokens]


def _labelled(ids: list[int], offsets: list[Span], spans: list[Span]) -> Tokens:
    """Label each token of which any part lies in a span. Some tokenizers give a space no width."""
    begins, ends = np.array(offsets, dtype=np.int64).reshape(-1, 2).T
    first, last = np.array([*spans, (1 << 62, 0)]).T
    nearest = np.searchsorted(last[:-1], begins - (begins == ends), side="right")
    return Tokens(ids, np.where(ends > first[nearest], ids, IGNORE).tolist())
