"""Keeps tool results out of the labels, if a template writes them inside the model's own turn, as Gemma 4's does."""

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
_EDGE = "x7f3c9a1e5dx"  # marks a result's two ends, in letters that no template escapes


@dataclass(frozen=True)
class InlineResults:
    """For a template whose answer goes on after the results. Users' text cannot spell these patterns' tokens."""

    turn: re.Pattern[str]  # group 1 is one of the model's turns, with the results in it
    results: re.Pattern[str]  # neighbouring results, after their first token: with that the model ends its call

    @classmethod
    def detect(cls, render: Callable[[Chat], str], call: ToolCall, control: re.Pattern[str]) -> Self | None:
        """Results are inline if no turn begins between the call and the answer."""
        before, between, after = around_results(render, call)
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


def around_results(render: Callable[[Chat], str], call: ToolCall) -> list[str]:
    """Render a call with two results. Return the text before, between and after them, which is empty if that fails."""
    question, answer = Turn(role="user", content=SLOT), Turn(role="assistant", content=SLOT)
    calling = Turn(role="assistant", content="", tool_calls=[call])
    result = Turn(role="tool", content=SLOT, name=call["function"]["name"], tool_call_id=call["id"])
    parts = render(Chat([question, calling, result, result, answer])).split(SLOT)
    return parts[1:4] if len(parts) == 5 else ["", "", ""]


@dataclass(frozen=True)
class ResultTags:
    """What any template writes around a result, whether or not these are control tokens."""

    opening: str  # the first tag, with which a model ends its call
    closing: str

    @classmethod
    def detect(cls, render: Callable[[Chat], str], call: ToolCall) -> Self:
        before, between, after = around_results(render, call)
        closing = re.sub(r"[^>\]\n]*\Z", "", os.path.commonprefix([between, after]))
        opening = re.search(r"\S.*?[>\]\n]", between[len(closing) :])
        return cls(opening[0] if opening and opening[0] in before else "", closing)

    def spans(self, chat: Chat, text: str, render: Callable[[Chat], str]) -> list[Span]:
        """Find each run of results, with its tags, by rendering the chat with marks. Empty if that fails."""
        turns = [t | {"content": _marked(t["content"])} if t["role"] == "tool" else t for t in chat.turns]
        parts = render(Chat(turns, chat.tools)).split(_EDGE)
        if "".join(parts) != text:
            return []
        edges = list(itertools.accumulate(map(len, parts)))
        spans: list[Span] = []
        for begin, end in zip(edges[::2], edges[1::2]):
            earliest = spans[-1][1] if spans else 0
            if self.opening and (at := text.rfind(self.opening, earliest, begin)) >= 0:
                follows_a_result = spans and not text[earliest:at].strip()
                begin = spans.pop()[0] if follows_a_result else at + len(self.opening)
            spans.append((begin, end + len(self.closing) * text.startswith(self.closing, end)))
        return spans


def _marked(result: str) -> str:
    """The marks go inside the blanks at a result's ends, since a template may trim those."""
    core = result.strip()
    return result.replace(core, f"{_EDGE}{core}{_EDGE}", 1) if core else result


def without(spans: list[Span], holes: list[Span]) -> list[Span]:
    """The parts of the spans that lie in no hole. Both lists are in order."""
    kept = []
    for begin, end in spans:
        for first, last in holes:
            if first < end and begin < last:
                kept.append((begin, first))
                begin = last
        kept.append((begin, end))
    return [(begin, end) for begin, end in kept if begin < end]
