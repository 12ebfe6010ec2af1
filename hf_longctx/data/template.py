"""A conversation as the tokenizer's chat template writes it, with the place of each answer."""

import json
import os
import re
from typing import Any

import jinja2
from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import render_jinja_template

from hf_longctx.data.shapes import Chat
from hf_longctx.data.turns import Turn
from hf_longctx.messages import InputError, say_once

Span = tuple[int, int]
_SLOT = "\ufdd0"  # a noncharacter, which stands for an answer
_TOOL = {"type": "function", "function": {"name": "probe", "description": "", "parameters": {"properties": {}}}}


class Template:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, control: re.Pattern[str]) -> None:
        """`control` matches the control tokens. Users' text must not, by the time it comes here."""
        if not tokenizer.chat_template:
            raise InputError(
                "the tokenizer has no chat template, which chats need. Name one that has, with --tokenizer."
            )
        self.tokenizer, self.control = tokenizer, control
        probe = Chat([{"role": "user", "content": "?"}, {"role": "assistant", "content": _SLOT}])
        tail = self._render(probe)[0].rpartition(_SLOT)[2]
        self.closing = tail[: found.end()] if (found := control.search(tail)) else tail  # what ends an answer
        call = {"id": "a" * 9, "type": "function", "function": {"name": "called", "arguments": {}}}
        calling = Chat([probe.turns[0], {"role": "assistant", "content": "", "tool_calls": [call]}], [_TOOL])
        try:
            shown = self._render(calling)[0]
        except InputError:
            shown = ""
        self.shows_tools, self.shows_calls = "probe" in shown, "called" in shown

    def prompt(self, chat: Chat) -> str:
        return self._render(chat, add_generation_prompt=True)[0]

    def write(self, chat: Chat) -> tuple[str, list[Span]]:
        """The text, and the span of each answer that is to be imitated, its end-of-turn token included."""
        chat = self._spell_out_tools(chat)
        try:
            text, spans = self._render(chat)
        except InputError:
            text, spans = self._render(chat := _alternating(chat))
            say_once("The chat template refused some chats' roles, so neighbouring turns of one side were joined.")
        answers = [turn for turn in chat.turns if turn["role"] == "assistant"]
        if len(spans) == len(answers):  # the template's own generation marks, which may stop short
            spans = [(b, e + len(self.closing) * self._closes_later(text, b, e)) for b, e in spans]
        else:
            spans = self._locate(chat, text, answers)
        return text, [span for span, turn in zip(spans, answers) if turn.get("weight", 1)]

    def _closes_later(self, text: str, begin: int, end: int) -> bool:
        return self.closing.strip() not in text[begin:end] and text.startswith(self.closing, end)

    def _render(self, chat: Chat, **options: Any) -> tuple[str, list[Span]]:
        source = self.tokenizer.get_chat_template(tools=chat.tools)
        marked = bool(re.search(r"\{%-?\s*generation\s*-?%\}", source))
        options |= self.tokenizer.special_tokens_map | {"chat_template": source, "return_assistant_tokens_mask": marked}
        try:
            texts, marks = render_jinja_template([chat.turns], chat.tools, **options)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise InputError(f"the chat template refuses this chat: {error}") from None
        return texts[0], marks[0] if marked else []

    def _locate(self, chat: Chat, text: str, answers: list[Turn]) -> list[Span]:
        """Write the chat again with a slot for each answer. The answers lie between the frames around the slots.

        Rendering prefixes would not do: templates move the system prompt, and treat the last turn differently.
        """
        turns = [{"role": "assistant", "content": _SLOT} if t["role"] == "assistant" else t for t in chat.turns]
        first, *frames = self._render(Chat(turns, chat.tools))[0].split(_SLOT)
        spans, begin = [], len(os.path.commonprefix([first, text]))
        for number, (frame, answer) in enumerate(zip(frames, answers), 1):
            rest = frame.removeprefix(self.closing)
            # Past its last control token, a frame may depend on the answer that follows.
            anchor = rest[: max((found.end() for found in self.control.finditer(rest)), default=len(rest.rstrip()))]
            earliest = begin + len(answer["content"]) * text.startswith(answer["content"], begin)
            if number == len(frames) and text.endswith(rest):
                end = len(text) - len(rest)
            elif anchor:
                end = text.find(anchor, earliest)
            else:
                end = text.find(frame, earliest)
                end += (len(frame) - len(rest)) * (end >= 0)
            if end < begin:
                break
            spans.append((begin, end))
            begin = end + len(os.path.commonprefix([rest, text[end : end + len(rest)]]))
        if not len(spans) == len(frames) == len(answers):
            raise InputError("the answers cannot be found in what the chat template writes. Give it generation marks.")
        return spans

    def _spell_out_tools(self, chat: Chat) -> Chat:
        """A template that knows no tools would drop them in silence, and teach empty answers."""
        turns, tools = list(chat.turns), chat.tools
        for index, turn in enumerate(turns):
            if "tool_calls" in turn and not self.shows_calls:
                say_once("The chat template shows no tool calls, so they are written into the answers as JSON.")
                calls = [f"<tool_call>{_json(call['function'])}</tool_call>" for call in turn["tool_calls"]]
                turns[index] = {key: value for key, value in turn.items() if key != "tool_calls"}
                turns[index]["content"] = "\n".join(filter(None, [turn["content"], *calls]))
        if tools and not self.shows_tools:
            say_once("The chat template shows no tools, so they are written into the system turn as JSON.")
            system = [turns.pop(0)["content"]] if turns and turns[0]["role"] == "system" else []
            listing = f"<tools>{_json([tool['function'] for tool in tools])}</tools>"
            turns, tools = [{"role": "system", "content": "\n\n".join([*system, listing])}, *turns], None
        return Chat(turns, tools)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _alternating(chat: Chat) -> Chat:
    """For a template that takes only a user and an assistant, by turns."""
    turns: list[Turn] = [{"role": "user", "content": ""}]
    for turn in chat.turns:
        last = turns[-1]
        if (turn["role"] == "assistant") != (last["role"] == "assistant"):
            turns.append(turn | {"role": "assistant" if last["role"] == "user" else "user"})
            continue
        last["content"] = "\n\n".join(filter(None, [last["content"], turn["content"]]))
        if "tool_calls" in turn:
            last["tool_calls"] = last.get("tool_calls", []) + turn["tool_calls"]
        if "weight" in turn:
            last["weight"] = 0
    return Chat(turns, chat.tools)
