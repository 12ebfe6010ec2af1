"""Finds the answers under a chat template that writes tool results inside the model's own turn, as Gemma 4's does."""

import itertools
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from hf_longctx.data.chats.turns import ToolCall, Turn
from hf_longctx.data.shapes import Chat

Span = tuple[int, int]
SLOT = "\ufdd0"  # a noncharacter, which stands for the text of a turn


@dataclass(frozen=True)
class InlineResults:
    """Patterns of control tokens, which a user's text cannot spell."""

    turn: re.Pattern[str]  # group 1 is one of the model's turns, with the results in it
    results: re.Pattern[str]  # neighbouring results, after their first token: with that the model ends its call

    @classmethod
    def detect(cls, render: Callable[[Chat], str], call: ToolCall, control: re.Pattern[str]) -> Self | None:
        """Render a call with two results. They are inline if no turn begins between the call and the answer."""
        question, answer = Turn(role="user", content=SLOT), Turn(role="assistant", content=SLOT)
        calling = Turn(role="assistant", content="", tool_calls=[call])
        result = Turn(role="tool", content=SLOT, name=call["function"]["name"], tool_call_id=call["id"])
        parts = render(Chat([question, calling, result, result, answer])).split(SLOT)
        if len(parts) != 5:
            return None
        _, before, between, after, _ = parts
        # The last line before the call opens the model's turn, with a control token and the model's role.
        header = re.search(rf"\n(({control.pattern})[^\n]*\n)[^\n]*$", before)
        shared = control.findall(os.path.commonprefix([between, after]))  # the last of these closes a result
        opening = control.search(between.rpartition(shared[-1])[2]) if shared else None
        if not header or not opening or header[2] in between + after:
            return None
        first, last = re.escape(opening[0]), re.escape(shared[-1])
        return cls(
            re.compile(rf"{re.escape(header[1])}(.*?)\s*(?={re.escape(header[2])}|\Z)", re.DOTALL),
            re.compile(rf"(?<={first}).*?{last}(?:\s*{first}.*?{last})*", re.DOTALL),
        )

    def taught(self, chat: Chat, text: str) -> list[Span] | None:
        """The spans of the answers to imitate, without the results. None if the text does not have the chat's turns."""
        sides = itertools.groupby(chat.turns, lambda turn: turn["role"] in ("assistant", "tool"))
        runs = [[turn for turn in turns if turn["role"] == "assistant"] for is_model, turns in sides if is_model]
        if len(written := list(self.turn.finditer(text))) != len(runs):
            return None
        spans: list[Span] = []
        for answers, turn in zip(runs, written):
            cuts = [edge for found in self.results.finditer(text, *turn.span(1)) for edge in found.span()]
            edges = [turn.start(1), *cuts, turn.end(1)]
            pieces = [(begin, end) for begin, end in zip(edges[::2], edges[1::2]) if begin < end]
            wanted = [answer.get("weight", 1) for answer in answers]
            if len(pieces) == len(answers):
                spans += itertools.compress(pieces, wanted)
            elif all(wanted):
                spans += pieces
        return spans
