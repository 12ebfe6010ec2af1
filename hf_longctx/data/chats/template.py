"""Renders a conversation with the tokenizer's chat template, and finds the place of each answer in the text."""

import contextlib
import itertools
import os
import re

import jinja2
from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import render_jinja_template

from hf_longctx.data.chats import adapting
from hf_longctx.data.chats.inline_results import SLOT, InlineResults, ResultTags, Span, without
from hf_longctx.data.chats.omissions import ASIDES, KINDS, lost_asides, missing_kinds, teaches_results, with_stand_ins
from hf_longctx.data.chats.turns import ToolCall, Turn
from hf_longctx.data.shapes import Chat
from hf_longctx.messages import InputError

_TOOL = {"type": "function", "function": {"name": "probe", "description": "", "parameters": {"properties": {}}}}


class Template:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, control: re.Pattern[str], notes: set[str]) -> None:
        """Learn the template's habits by rendering a few short chats.

        `control` matches the control tokens; `Encoder` has hidden their spellings in users' text by then.
        Whatever a chat loses or has changed on its way is added to `notes`.
        """
        if not tokenizer.chat_template:
            raise InputError(
                "the tokenizer has no chat template, which chats need. Name one that has, with --tokenizer."
            )
        self.tokenizer, self.control, self.notes = tokenizer, control, notes
        probe = Chat([{"role": "user", "content": "?"}, {"role": "assistant", "content": SLOT}])
        tail = self._render(probe)[0].rpartition(SLOT)[2]
        self.closing = tail[: found.end()] if (found := control.search(tail)) else tail  # what ends an answer
        call = ToolCall(id="a" * 9, type="function", function={"name": "called", "arguments": {}})
        calling = probe.turns[1] | {"tool_calls": [call]}
        shown = self._try(Chat([probe.turns[0], calling | {"content": ""}], [_TOOL]))
        self.shows_tools, self.shows_calls = "probe" in shown, "called" in shown
        twice = self._try(Chat([probe.turns[0], calling | {"content": "", "tool_calls": [call, call]}], [_TOOL]))
        self.shows_several_calls = twice.count("called") > shown.count("called")
        asked, prompt = self._try(Chat(probe.turns[:1])), self._try(Chat(probe.turns[:1]), add_generation_prompt=True)
        self.header = prompt[len(os.path.commonprefix([asked, prompt])) :]  # what a model's own text follows
        self.after_answer = self._what_follows(probe.turns, "user")
        self.after_call = self._what_follows([probe.turns[0], calling], "tool") or self.after_answer
        self.inline_results = InlineResults.detect(self._try, call, control)
        self.result_tags = ResultTags.detect(self._try, call)

    def _try(self, chat: Chat, **options: object) -> str:
        """The rendered text, or nothing if the template refuses the chat."""
        try:
            return self._render(chat, **options)[0]
        except InputError:
            return ""

    def _what_follows(self, turns: list[Turn], role: str) -> str:
        """The control token that opens the next turn. Some templates have no other end for an answer."""
        ending = self._try(Chat(turns)).rpartition(SLOT)[2]
        longer = self._try(Chat([*turns, {"role": role, "content": "?"}])).rpartition(SLOT)[2]
        return self._control_at(longer, len(ending)) if longer.startswith(ending) else ""

    def _control_at(self, text: str, position: int) -> str:
        """The control token that comes next, with any blanks before it, or nothing."""
        found = self.control.search(text, position)
        return text[position : found.end()] if found and not text[position : found.start()].strip() else ""

    def stop_tokens(self) -> list[str]:
        """The control tokens that end an answer: its own end if it has one, and else those that open the next turn."""
        return self.control.findall(self.closing) or self.control.findall(self.after_answer + self.after_call)

    def prompt(self, chat: Chat) -> str:
        return self._render(chat, add_generation_prompt=True)[0]

    def text(self, chat: Chat) -> str:
        return self._render(chat)[0]

    def cuts(self, chat: Chat) -> list[int]:
        """The numbers of turns after which the chat must end, for the template to show that answer's asides.

        Many templates show reasoning only in a chat's last round.
        """
        cuts: list[int] = []
        lost = self._lost_asides(chat)
        for at in reversed(range(len(chat.turns) - 1)):
            if at not in lost or chat.turns[at + 1]["role"] == "assistant":
                continue
            with contextlib.suppress(InputError):  # the template may refuse a chat that ends there
                lost_in_start = self._lost_asides(Chat(chat.turns[: at + 1], chat.tools))
                if lost_in_start.get(at, set()) < lost[at]:
                    cuts.insert(0, at + 1)
                    lost = lost_in_start
        return cuts

    def _lost_asides(self, chat: Chat) -> dict[int, set[str]]:
        if not lost_asides(chat, ""):  # it has none
            return {}
        plain = with_stand_ins(chat)
        return lost_asides(plain, self._render_whole(plain)[1])

    def write(self, original: Chat, may_omit: bool = False) -> tuple[str, list[Span]]:
        """The text, and the spans of the answers that are to be imitated, their end-of-turn tokens included.

        A chat that would lose reasoning, or remarks beside tool calls, is refused unless the template `may_omit` them.
        """
        chat, text, marks = self._render_whole(original)
        for kind in sorted({kind for kinds in self._lost_asides(original).values() for kind in kinds}):
            if not may_omit:
                raise InputError(f"the chat template has no place for this chat's {kind}.")
            self.notes.add(f"the chat template leaves out some {kind}")
        if not any(turn["role"] == "tool" for turn in chat.turns):
            return self._taught(chat, text, marks)
        if self.inline_results and (taught := self.inline_results.taught(chat, text)) is not None:
            return text, taught
        results = self.result_tags.spans(chat, text, self._try)
        text, taught = self._taught(chat, text, marks)
        if not results and teaches_results(chat, [text[begin:end] for begin, end in taught]):
            raise InputError("the chat template writes tool results inside an answer. Give it generation marks.")
        return text, without(taught, results)

    def _taught(self, chat: Chat, text: str, marks: list[Span]) -> tuple[str, list[Span]]:
        """Find the answers to imitate. The text grows by a token if only the next turn would end the last of them."""
        answers = [turn for turn in chat.turns if turn["role"] == "assistant"]
        if _marks_hold(text, marks, answers):  # the template's own generation marks, which may stop short
            spans = [self._with_closing(text, *span) for span in marks]
        elif spans := self._locate_by_slots(chat, text, answers):
            spans = self._from_their_headers(text, spans)
        elif not (spans := self._locate_by_headers(chat, text)):
            spans = self._from_their_headers(text, self._locate_by_prefixes(chat, text))
        taught = []
        for (begin, end), answer in zip(spans, answers):
            if not answer.get("weight", 1):
                continue
            if not self._ends_in_control(text[begin:end]):
                if answer is chat.turns[-1] and not text[end:].strip():
                    text += self.after_call if "tool_calls" in answer else self.after_answer
                end += len(self._control_at(text, end))
            if not self._ends_in_control(text[begin:end]):
                self.notes.add(
                    "the chat template ends an answer with no control token, so a model may not learn to stop"
                )
            taught.append((begin, end))
        return text, taught

    def _render_whole(self, original: Chat) -> tuple[Chat, str, list[Span]]:
        """Render the chat in a form that the template writes whole, or refuse it. Also returns that form."""
        chat = self._with_its_tools(original)
        try:
            text, spans = self._render(chat)
        except InputError:
            chat = adapting.alternating(chat)
            text, spans = self._render(chat)
            self.notes.add("the chat template refuses the roles, so neighbouring turns of one side are joined")
        missing = missing_kinds(original, text)
        for role in ("system", "tool"):
            if KINDS[role] in missing and KINDS[role] in self._dropped(chat):
                moved = adapting.as_the_users(chat, role)
                if (still := missing_kinds(original, self._try(moved))) < missing:
                    chat, missing, (text, spans) = moved, still, self._render(moved)
                    self.notes.add(f"the chat template does not show {KINDS[role]}, so the user's turn holds it")
        if missing - ASIDES and (lost := sorted(self._dropped(chat) - ASIDES)):
            raise InputError(f"the chat template leaves out some of this chat's {' and '.join(lost)}.")
        return chat, text, spans

    def _dropped(self, chat: Chat) -> set[str]:
        """The kinds of piece that the template drops from this chat, and does not merely spell in another way."""
        plain = with_stand_ins(chat)
        return missing_kinds(plain, self._try(plain))

    def _with_its_tools(self, chat: Chat) -> Chat:
        """Rewrite tools and calls that the template would drop, which would teach empty answers."""
        most_calls = max((len(turn.get("tool_calls", [])) for turn in chat.turns), default=0)
        if most_calls and not self.shows_calls:
            self.notes.add("the chat template shows no tool calls, so they are written into the answers as JSON")
            chat = adapting.calls_as_text(chat)
        elif most_calls > 1 and not self.shows_several_calls:
            self.notes.add("the chat template shows one tool call a turn, so each call gets a turn of its own")
            chat = adapting.one_call_a_turn(chat)
        if chat.tools and not self.shows_tools:
            self.notes.add("the chat template shows no tools, so they are written into the system turn as JSON")
            chat = adapting.tools_as_text(chat)
        return chat

    def _ends_in_control(self, answer: str) -> bool:
        answer = answer.rstrip()
        return any(found.end() == len(answer) for found in self.control.finditer(answer))

    def _from_their_headers(self, text: str, spans: list[Span]) -> list[Span]:
        """Widen each span back to its header. A model writes all that follows its prompt, such as an empty <think>."""
        if not self.control.search(self.header):  # then a question could spell it
            return spans
        widened, earliest = [], 0
        for begin, end in spans:
            at = text.rfind(self.header, earliest, begin)
            widened.append((begin if at < 0 else at + len(self.header), end))
            earliest = end
        return widened

    def _with_closing(self, text: str, begin: int, end: int) -> Span:
        closes_later = self.closing.strip() not in text[begin:end] and text.startswith(self.closing, end)
        return begin, end + len(self.closing) if closes_later else end

    def _render(self, chat: Chat, **options: object) -> tuple[str, list[Span]]:
        source = self.tokenizer.get_chat_template(tools=chat.tools)
        marked = bool(re.search(r"\{%-?\s*generation\s*-?%\}", source))
        options |= self.tokenizer.special_tokens_map | {"chat_template": source, "return_assistant_tokens_mask": marked}
        try:
            texts, marks = render_jinja_template([chat.turns], chat.tools, **options)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise InputError(f"the chat template refuses this chat: {error}") from None
        return texts[0], marks[0] if marked else []

    def _locate_by_slots(self, chat: Chat, text: str, answers: list[Turn]) -> list[Span]:
        """Write the chat again with a slot for each answer. The answers lie between the frames around the slots.

        Returns nothing if the frames are not in the text.
        """
        turns = [Turn(role="assistant", content=SLOT) if t["role"] == "assistant" else t for t in chat.turns]
        first, *frames = self._try(Chat(turns, chat.tools)).split(SLOT)
        spans, begin = [], len(os.path.commonprefix([first, text]))
        for number, (frame, answer) in enumerate(zip(frames, answers), 1):
            rest = frame.removeprefix(self.closing)
            # Past its last control token, a frame may depend on the answer that follows.
            anchor = rest[: max((found.end() for found in self.control.finditer(rest)), default=len(rest.rstrip()))]
            earliest = begin + len(answer["content"]) if text.startswith(answer["content"], begin) else begin
            if number == len(frames) and text.endswith(rest):
                end = len(text) - len(rest)
            elif anchor:
                end = text.find(anchor, earliest)
            elif (end := text.find(frame, earliest)) >= 0:
                end += len(frame) - len(rest)
            if end < begin:
                break
            spans.append((begin, end))
            begin = end + len(os.path.commonprefix([rest, text[end : end + len(rest)]]))
        return spans if len(spans) == len(frames) == len(answers) else []

    def _locate_by_headers(self, chat: Chat, text: str) -> list[Span]:
        """Find answers that span several of the template's messages, as gpt-oss's reasoning and reply do.

        Every message opens with one control token, and the model's own open with the header. Returns nothing if the
        text does not have the chat's turns.
        """
        if not (opening := self.control.search(self.header)):
            return []
        header, begins = self.header[opening.start() :], [m.start() for m in re.finditer(re.escape(opening[0]), text)]
        messages = itertools.pairwise([*begins, len(text)])
        spans = []
        for is_models, group in itertools.groupby(messages, lambda message: text.startswith(header, message[0])):
            run = list(group)
            if is_models:
                begin, end = run[0][0] + len(header), run[-1][1]
                spans.append((begin, begin + len(text[begin:end].rstrip())))
        runs = _weights_by_run(chat.turns)
        if len(runs) > len(spans):  # tool results may lie inside the model's messages
            runs = _weights_by_run([turn for turn in chat.turns if turn["role"] != "tool"])
        if len(runs) != len(spans) or any(len(set(weights)) > 1 for weights in runs):
            return []
        return [span for span, weights in zip(spans, runs) for _ in weights]  # neighbouring answers share their span

    def _locate_by_prefixes(self, chat: Chat, text: str) -> list[Span]:
        """The last resort, since templates move the system prompt, and treat the last turn differently."""
        spans = []
        for index, turn in enumerate(chat.turns):
            if turn["role"] == "assistant":
                before = self._try(Chat(chat.turns[:index], chat.tools), add_generation_prompt=True)
                after = self._try(Chat(chat.turns[: index + 1], chat.tools))
                if not (before and len(before) < len(after) and after.startswith(before) and text.startswith(after)):
                    raise InputError(
                        "the answers cannot be found in what the chat template writes. Give it generation marks."
                    )
                spans.append((len(before), len(after)))
        return spans


def _marks_hold(text: str, spans: list[Span], answers: list[Turn]) -> bool:
    """Whether generation marks enclose every piece of the answers that the text has."""
    if len(spans) != len(answers):
        return False
    alone = [Chat([answer]) for answer in answers]
    for chat, (begin, end) in zip(alone, spans):
        if (outside := missing_kinds(chat, text[begin:end])) and outside - missing_kinds(chat, text):
            return False
    return True


def _weights_by_run(turns: list[Turn]) -> list[list[int]]:
    """The weights of each run of neighbouring answers."""
    sides = itertools.groupby(turns, lambda turn: turn["role"] == "assistant")
    return [[turn.get("weight", 1) for turn in run] for is_models, run in sides if is_models]
