"""Reads the turns of a conversation, in any of the usual spellings, into the one that chat templates take."""

import ast
import json
import math
import re
from typing import Any, Literal, NotRequired, TypedDict

from hf_longctx.data.reading.read import parse_json
from hf_longctx.messages import InputError, unknown

JsonObject = dict[str, Any]


class ToolCall(TypedDict):
    type: Literal["function"]
    function: JsonObject  # its name and arguments
    id: NotRequired[str]


class Turn(TypedDict):
    role: str  # system, user, assistant or tool
    content: str
    weight: NotRequired[int]  # 0 for an answer that is not to be imitated
    tool_calls: NotRequired[list[ToolCall]]
    name: NotRequired[str]
    tool_call_id: NotRequired[str]
    reasoning_content: NotRequired[str]  # these three hold the same text: templates differ in which they read
    thinking: NotRequired[str]
    reasoning: NotRequired[str]


_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "ipython"), "tool"),
}
_ANY_ROLE = rf"""\s*["'](?:{"|".join(_ROLES)})["']"""
_PASSED_ON: tuple[Literal["name", "tool_call_id"], ...] = ("name", "tool_call_id")
_REASONING = ("reasoning_content", "thinking", "reasoning")
_SWITCHES = ("weight", "loss_weight", "loss", "train", "training")  # whether an answer is imitated
_KNOWN = {"role", "from", "content", "value", "tool_calls", "function_call", *_PASSED_ON, *_REASONING, *_SWITCHES}


def fields_of(record: object, what: str) -> JsonObject:
    """A record's fields by lower-case name. Nulls and NaNs are left out, since tables fill in every column."""
    if not isinstance(record, dict):
        raise InputError(f"{what} must be an object, not {brief(record)}.")
    fields: JsonObject = {}
    for key, value in record.items():
        if not is_null(value) and fields.setdefault(str(key).strip().lower(), value) != value:
            raise InputError(f"{what} has two different fields named {str(key).strip().lower()!r}.")
    return fields


def is_null(value: object) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def brief(value: object) -> str:
    text = json.dumps(value, default=str)
    return text if len(text) <= 40 else text[:40] + "…"


def as_text(value: object, what: str) -> str:
    """Read a string, a number, the typed parts of a message, or a list of lines. Other lists of texts are refused."""
    if isinstance(value, list):
        if all(isinstance(part, str) for part in value) and not all(part[-1:].isspace() for part in value[:-1]):
            raise InputError(f"{what} is a list of {len(value)} texts. Join them, or give each a record of its own.")
        parts = [_text_of_part(part) if isinstance(part, dict) else part for part in value]
        if all(isinstance(part, str) for part in parts):
            return "".join(map(str, parts))
    if isinstance(value, str | int | float):
        return value if isinstance(value, str) else json.dumps(value)
    raise InputError(f"{what} must be text, not {brief(value)}.")


def _text_of_part(part: JsonObject) -> object:
    if part.get("type", "text") not in ("text", "input_text", "output_text"):
        return None
    return next((part[key] for key in ("text", "value", "content") if part.get(key) is not None), None)


def holds_turns(cell: str) -> bool:
    """Whether a table's cell is a turn or a list of them, and not a text that happens to be JSON."""
    key = r"""["'](?:role|from)["']\s*:"""
    in_a_list = re.match(r"""\[\s*\{\s*["']\w+["']\s*:""", cell) and re.search(key + _ANY_ROLE, cell, re.IGNORECASE)
    return bool(in_a_list or re.match(r"\[?\s*\{\s*" + key, cell))


def _parse_cell(text: str, what: str) -> object:
    """Parse JSON, or the Python literal that pandas writes for a list."""
    try:
        return parse_json(text)
    except InputError as error:
        try:
            return parse_json(json.dumps(ast.literal_eval(text.strip())))
        except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
            raise InputError(f"{what} is {error}") from None


def as_list(value: object, what: str) -> list[Any]:
    """Read a list, one object as a list of one, or a table's cell that holds either as text."""
    if isinstance(value, str):
        value = _parse_cell(value, what) if value.strip() else []
    if not isinstance(value, list | dict):
        raise InputError(f"{what} must be a list, not {brief(value)}.")
    return value if isinstance(value, list) else [value]


def as_flag(value: object, what: str) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "1", "1.0", "yes", "", "false", "0", "0.0", "no"):
        raise InputError(f"{what} must be true or false, not {brief(value)}.")
    return word not in ("false", "0", "0.0", "no")


def read_turns(value: object, what: str, unread: set[str]) -> list[Turn]:
    """Read a list of turns. The names of their fields that we do not know are added to `unread`."""
    turns = []
    for number, turn in enumerate(as_list(value, what), 1):
        fields = fields_of(turn, f"turn {number} of {what}")
        unread |= {f"{what}.{name}" for name in fields.keys() - _KNOWN if fields[name] not in ("", [], {})}
        turns.append(_turn(fields, number))
    return turns


def read_tools(value: object) -> list[JsonObject] | None:
    tools = as_list(value, "tools")
    if not all(isinstance(tool, dict) for tool in tools):
        raise InputError(f"each of the tools must be an object, not {brief(tools)}.")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools] or None


def _turn(fields: JsonObject, number: int) -> Turn:
    role, content = fields.get("role", fields.get("from")), fields.get("content", fields.get("value"))
    if role is None:
        raise InputError(f"turn {number} has no role.")
    if (role := str(role).strip().lower()) not in _ROLES:
        raise unknown("role", role, ("system", "user", "assistant", "tool"))
    calls = as_list(fields.get("tool_calls", fields.get("function_call", [])), "tool_calls")
    if role == "function_call":
        calls, content = as_list(content, f"the call in turn {number}"), ""
    if content is None and not calls and not any(fields.get(name) for name in _REASONING):
        raise InputError(f"turn {number} has no content.")
    if _ROLES[role] == "tool" and not isinstance(content, str):
        content = json.dumps(content, ensure_ascii=False, default=str)

    turn: Turn = {"role": _ROLES[role], "content": as_text("" if content is None else content, f"turn {number}")}
    for name in _PASSED_ON:
        if name in fields:
            turn[name] = as_text(fields[name], name)
    if reasoning := next((as_text(fields[name], name) for name in _REASONING if fields.get(name)), ""):
        turn |= {"reasoning_content": reasoning, "thinking": reasoning, "reasoning": reasoning}
    if calls:
        turn["tool_calls"] = [_call(fields_of(call, "a tool call")) for call in calls]
    if not all(as_flag(fields[name], f"the {name} of turn {number}") for name in _SWITCHES if name in fields):
        turn["weight"] = 0
    return turn


def _call(fields: JsonObject) -> ToolCall:
    function = fields_of(fields.get("function", fields), "a tool call")
    if "name" not in function:
        raise InputError("a tool call has no name.")
    arguments = function.get("arguments", {})
    if isinstance(arguments, str):  # as OpenAI writes them; a template would quote them a second time
        arguments = next(iter(as_list(arguments, "the arguments of a tool call")), {})
    call = ToolCall(type="function", function={"name": as_text(function["name"], "a name"), "arguments": arguments})
    return call | {"id": str(fields["id"])} if "id" in fields else call
