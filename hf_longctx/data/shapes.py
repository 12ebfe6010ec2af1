"""Recognises the shape of a record, and turns it into one of six kinds of example."""

import os
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from hf_longctx.data.chats.turns import (
    JsonObject,
    Turn,
    as_flag,
    as_list,
    as_text,
    brief,
    fields_of,
    holds_turns,
    is_null,
    read_tools,
    read_turns,
)
from hf_longctx.messages import InputError
from hf_longctx.ops.logprobs import IGNORE

MODEL_WRITTEN = "model_written"  # the field that says where a question of `data synthesize` came from
# What precedes the last answer of a conversation that is written out as one text.
_UP_TO_AN_ANSWER = re.compile(r".*\n(?:#+ )?(?:assistant|response|gpt|bot|ai):", re.IGNORECASE | re.DOTALL)


class Fields(dict[str, object]):
    """A record's fields. It remembers which of them have not been read, so that the user can be told."""

    def __init__(self, values: JsonObject) -> None:
        super().__init__(values)
        self.unread = {name for name, value in values.items() if value not in ("", [], {})}

    def __getitem__(self, name: str) -> object:
        self.unread.discard(name)
        return super().__getitem__(name)

    def get(self, name: str, default: object = None) -> object:
        return self[name] if name in self else default  # noqa: SIM401

    def turns(self, name: str) -> list[Turn]:
        return read_turns(self[name], name, self.unread)


class Text(NamedTuple):
    text: str


class Tokens(NamedTuple):
    input_ids: list[int]
    labels: list[int]


class Completion(NamedTuple):
    prompt: str
    completion: str


class Chat(NamedTuple):
    turns: list[Turn]
    tools: list[JsonObject] | None = None


class Preference(NamedTuple):
    chosen: Chat | Completion
    rejected: Chat | Completion


class Asked(NamedTuple):
    """A question about a text. Training and `generate` lay it out alike, with the question last."""

    context: str
    question: str
    answer: str = ""

    def prompt(self, chat: bool) -> str:
        request = self.question if chat else f"Question: {self.question}\nAnswer:"
        return f"{self.context.rstrip()}\n\n{request}".lstrip()

    def laid_out(self, chat: bool) -> Chat | Completion:
        if chat:
            return Chat(_as_turns(self.prompt(chat), "user") + _as_turns(self.answer, "assistant"))
        return Completion(self.prompt(chat), f" {self.answer.lstrip()}")


Example = Text | Tokens | Completion | Chat | Preference | Asked


def recognise(given: object, columns: Mapping[str, str], unread: set[str] | None = None) -> tuple[str, Example | None]:
    """Return the name of the record's shape and its example, which is None if the record says `label: false`.

    The names of the fields that play no part in the example are added to `unread`.
    """
    record = {"text": given} if isinstance(given, str) else given
    if not isinstance(record, dict):
        raise InputError(f"a record must be an object, not {brief(record)}.")
    fields = fields_of(record, "a record")
    paths = {ours: theirs.strip().lower() for ours, theirs in columns.items()}
    named = {ours: follow(fields, path) for ours, path in paths.items()}
    present = Fields({name: value for name, value in (fields | named).items() if value is not None})
    present.unread -= {name for path in paths.values() for name in (path, path.partition(".")[0])} - named.keys()
    if "system" in columns or any(str(key).strip().lower() == "system" for key in record):
        present.setdefault("system", "")  # a row whose system prompt is null is as much a chat as its neighbours
    fitting = [name for name, (needed, _) in _SHAPES.items() if present.keys() >= set(needed)]
    asked = {name for needed, _ in _SHAPES.values() for name in needed} & named.keys()
    fitting = [name for name in fitting if not asked or asked & set(_SHAPES[name][0])] or fitting
    if missing := [columns[name] for name in asked if name not in present]:
        raise InputError(f"there is no field {missing[0]!r} among {list(fields)[:8]}.")
    if not fitting:
        if null := [key for key, value in record.items() if is_null(value) and str(key).lower() in FIELDS]:
            raise InputError(f"{null[0]!r} is null.")
        raise InputError(
            f"the fields {list(fields)[:8]} are of no known shape. Name yours, as in columns: {{text: body}}."
        )
    shape, label = fitting[0], present.get("label", present.get("kto_tag", True))
    if shape in ("text", "tokens"):  # a number there is a class, not a verdict
        label = str(label).strip().lower() != "false"
    if not as_flag(label, "label"):
        return shape, None
    example = _SHAPES[shape][1](present)
    if unread is not None:
        unread |= present.unread
    return shape, example


def follow(fields: JsonObject, path: str) -> object:
    """The field of that name or, for `page.body`, the one inside another. None if there is none."""
    outer, _, inner = path.partition(".")
    if path in fields or not isinstance(fields.get(outer), dict):
        return fields.get(path)
    return follow(fields_of(fields[outer], outer), inner)


def _chat(fields: Fields, turns: list[Turn]) -> Chat:
    system = as_text(fields.get("system", ""), "system")
    first = turns[0]["content"] if turns and turns[0]["role"] == "system" else None
    if system and first is None:
        turns = [{"role": "system", "content": system}, *turns]
    elif system and system != first:  # the turn wins
        fields.unread.add("system")
    return Chat(turns, read_tools(fields.get("tools") or fields.get("functions", [])))


def _tokens(fields: Fields) -> Tokens:
    def numbers(name: str, default: list[int]) -> list[int]:
        values = as_list(fields.get(name, default), name)
        if not all(isinstance(value, int) for value in values) or (default and len(values) != len(default)):
            raise InputError(f"{name} must hold one whole number per token, not {brief(values)}.")
        return values

    ids = numbers("input_ids", [])
    labels, (real, *masks) = numbers("labels", ids), (numbers(name, [1] * len(ids)) for name in _MASKS)
    labels = [label if all(taught) else IGNORE for label, *taught in zip(labels, *masks)]
    return Tokens(*([value for value, keep in zip(values, real) if keep] for values in (ids, labels)))


def _instruction(fields: Fields) -> list[Turn]:
    turns = []
    for pair in as_list(fields.get("history", []), "history"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise InputError(f"history must hold pairs of a question and an answer, not {brief(pair)}.")
        turns += _as_turns(as_text(pair[0], "history"), "user") + _as_turns(as_text(pair[1], "history"), "assistant")
    material = "input" if "input" in fields else "context"  # as Dolly's records call it
    parts = (as_text(fields.get(name, ""), name) for name in ("instruction", material))
    return turns + _as_turns("\n\n".join(part for part in parts if part.strip()), "user")


def _text_or_turns(fields: Fields, name: str) -> str | list[Turn]:
    value = fields[name]
    has_turns = holds_turns(value) if isinstance(value, str) else isinstance(value, list | dict)
    return fields.turns(name) if has_turns else as_text(value, name)


def _as_turns(value: str | list[Turn], role: str) -> list[Turn]:
    return [{"role": role, "content": value}] if isinstance(value, str) else value


def _answered(fields: Fields, prompt: str | list[Turn], answer: str | list[Turn]) -> Chat | Completion:
    """Make an example in which only the answer is imitated. Two plain strings are taken to be formatted already."""
    is_chat = "system" in fields or fields.get("tools") or fields.get("functions")
    if isinstance(prompt, str) and isinstance(answer, str) and not is_chat:
        return Completion(prompt, answer)
    context = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in _as_turns(prompt, "user")]
    return _chat(fields, context + _as_turns(answer, "assistant"))


def _preference(fields: Fields) -> Preference:
    chosen, rejected = _text_or_turns(fields, "chosen"), _text_or_turns(fields, "rejected")
    prompt: str | list[Turn] = ""
    if name := next((name for name in ("prompt", "conversations", "question") if name in fields), None):
        prompt = _text_or_turns(fields, name)
    elif "instruction" in fields or fields.get("input"):
        prompt = _instruction(fields)

    if isinstance(chosen, str) and isinstance(rejected, str):
        prompt = prompt or _shared_prompt(chosen, rejected)
        if isinstance(prompt, str) and chosen.startswith(prompt) and rejected.startswith(prompt):
            chosen, rejected = chosen[len(prompt) :], rejected[len(prompt) :]
    else:
        chosen, rejected = _as_turns(chosen, "assistant"), _as_turns(rejected, "assistant")
        shared = os.path.commonprefix([[repr(turn) for turn in turns[:-1]] for turns in (chosen, rejected)])
        if any(turn["role"] == "user" for turn in chosen[: len(shared)]):  # the prompt is inside, whether or not apart
            prompt, chosen, rejected = chosen[: len(shared)], chosen[len(shared) :], rejected[len(shared) :]
    if not prompt:
        raise InputError("chosen and rejected have no prompt, either apart or in common.")
    return Preference(_answered(fields, prompt, chosen), _answered(fields, prompt, rejected))


def _shared_prompt(chosen: str, rejected: str) -> str:
    """What both begin with: up to the last answer if it is a transcript, and else up to a whole word."""
    shared = os.path.commonprefix([chosen, rejected])
    if transcript := _UP_TO_AN_ANSWER.match(shared):
        return transcript[0]
    return re.sub(r"\s\S*\Z|\A\S*\Z", "", shared)


def _alpaca(fields: Fields) -> Chat:
    return _chat(fields, _instruction(fields) + _as_turns(as_text(fields["output"], "output"), "assistant"))


def _completion(fields: Fields) -> Chat | Completion:
    return _answered(fields, _text_or_turns(fields, "prompt"), _text_or_turns(fields, "completion"))


def _asked(fields: Fields) -> Asked:
    asked = Asked(*(as_text(fields[name], name) for name in Asked._fields))
    fields.unread.discard(MODEL_WRITTEN)
    if not asked.question.strip():
        raise InputError("the question is empty.")
    return asked


# In order of precedence: the fields that a shape needs, and how it is read.
_SHAPES: dict[str, tuple[tuple[str, ...], Callable[[Fields], Example]]] = {
    "tokens": (("input_ids",), _tokens),
    "preference": (("chosen", "rejected"), _preference),
    "messages": (("messages",), lambda fields: _chat(fields, fields.turns("messages"))),
    "sharegpt": (("conversations",), lambda fields: _chat(fields, fields.turns("conversations"))),
    "alpaca": (("instruction", "output"), _alpaca),
    "completion": (("prompt", "completion"), _completion),
    "text": (("text",), lambda fields: Text(as_text(fields["text"], "text"))),
    "question": (Asked._fields, _asked),
}
_MASKS = ("attention_mask", "completion_mask", "assistant_masks")
FIELDS = [name for needed, _ in _SHAPES.values() for name in needed]
FIELDS += ["input", "system", "history", "tools", "functions", "label", "labels", *_MASKS]
