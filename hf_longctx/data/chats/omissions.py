"""Checks that a chat template has written every piece of a chat. Templates drop what they do not know, in silence."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator

from hf_longctx.data.chats.turns import Turn
from hf_longctx.data.shapes import Chat

KINDS = {"system": "system text", "user": "questions", "assistant": "answers", "tool": "tool results"}
# What a model writes on its way to an answer. Without these a chat still makes sense, but teaches less.
ASIDES = {"reasoning", "remarks beside tool calls"}
_DISTINCT = 6  # characters; a shorter result could be there by chance
_THINKING = re.compile(r"(?:\s*<think>)?(.*)</think>(.*)", re.DOTALL)


def missing_kinds(chat: Chat, text: str) -> set[str]:
    """The kinds of piece, such as "reasoning", of which the text lacks one."""
    missing = set()
    for (kind, piece), count in Counter((kind, piece.strip()) for kind, piece in _pieces(chat)).items():
        # Some templates write a piece as a JSON string.
        spellings = piece, json.dumps(piece, ensure_ascii=False)[1:-1], json.dumps(piece)[1:-1]
        if piece and not any(text.count(spelling) >= count for spelling in spellings):
            missing.add(kind)
    return missing


def lost_asides(chat: Chat, text: str) -> dict[int, set[str]]:
    """The kinds of aside that the text lacks, by the index of their answer. Only answers that are taught count."""
    taught = ((at, turn) for at, turn in enumerate(chat.turns) if turn["role"] == "assistant" and turn.get("weight", 1))
    return {at: lost for at, turn in taught if (lost := missing_kinds(Chat([turn]), text) & ASIDES)}


def with_stand_ins(chat: Chat) -> Chat:
    """Put a plain word for each text. A template may escape or edit a text, but can only keep or drop a word."""
    words = (f"word{number}x" for number in itertools.count())
    turns: list[Turn] = []
    for turn in chat.turns:
        reasoning, content = _thought_and_said(turn)
        thought = f"<think>\n{next(words)}\n</think>\n\n" if reasoning.strip() else ""
        turn = turn | {"content": thought + (content.strip() and next(words))}
        if turn.get("reasoning", "").strip():
            word = next(words)
            turn |= {"reasoning_content": word, "thinking": word, "reasoning": word}
        if "tool_calls" in turn:
            functions = ({"name": next(words), "arguments": {"key": next(words)}} for _ in turn["tool_calls"])
            turn["tool_calls"] = [call | {"function": plain} for call, plain in zip(turn["tool_calls"], functions)]
        turns.append(turn)
    tools = [tool | {"function": tool["function"] | {"description": ""}} for tool in chat.tools or []]
    return Chat(turns, tools or None)


def teaches_results(chat: Chat, taught: list[str]) -> bool:
    """Whether the labelled text holds a tool's result, which no answer quotes."""
    results = [turn["content"].strip() for turn in chat.turns if turn["role"] == "tool"]
    found = [result for result in results if len(result) >= _DISTINCT and any(result in text for text in taught)]
    answers = Chat([turn for turn in chat.turns if turn["role"] == "assistant"])
    return any(all(result not in piece for _, piece in _pieces(answers)) for result in found)


def _pieces(chat: Chat) -> Iterator[tuple[str, str]]:
    """Each piece of text in the chat, with its kind."""
    for tool in chat.tools or []:
        yield from (("tools", text) for text in _texts([tool["function"].get(key) for key in ("name", "description")]))
    for turn in chat.turns:
        reasoning, content = _thought_and_said(turn)
        yield "reasoning", reasoning
        yield "remarks beside tool calls" if "tool_calls" in turn else KINDS[turn["role"]], content
        yield "reasoning", turn.get("reasoning", "")
        for call in turn.get("tool_calls", []):
            yield from (("tool calls", text) for text in _texts(call["function"]))


def _thought_and_said(turn: Turn) -> tuple[str, str]:
    """Part the reasoning that opens an answer's content from the rest."""
    thinking = _THINKING.fullmatch(turn["content"]) if turn["role"] == "assistant" else None
    return (thinking[1], thinking[2]) if thinking else ("", turn["content"])


def _texts(value: object) -> Iterator[str]:
    """The strings among a value's parts, at any depth."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _texts(part)
