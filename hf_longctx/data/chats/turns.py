"""Reads the turns of a conversation, in any of the usual spellings, into the one that chat templates take."""

import ast
import json
import math
import re
from typing import Any, Literal, NotRequired, TypedDict

from hf_longctx.data.reading.read import parse_json
from hf_longctx.messages import InputError, unknown

JsonObject = dict[str, Any]
SURROGATE = re.compile("[\ud800-\udfff]")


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
_CONTENT = ("content", "value", "parts")
_KNOWN = {"role", "from", "tool_calls", "function_call", *_CONTENT, *_PASSED_ON, *_REASONING, *_SWITCHES}
# What each type of a message's part holds.
_PARTS = {
    **dict.fromkeys(("text", "input_text", "output_text", "refusal"), "text"),
    **dict.fromkeys(("reasoning", "reasoning_text", "thinking", "redacted_thinking"), "reasoning"),
    **dict.fromkeys(("tool_call", "tool_use", "function_call"), "call"),
    **dict.fromkeys(("tool_result", "function_call_output"), "result"),
    **dict.fromkeys(("image", "image_url", "input_image", "audio", "input_audio", "video"), "media"),
}
_TEXT_KEYS = ("text", "value", "content", "refusal")
_MEDIA_KEYS = {"data", "source", "image", "image_url", "input_audio"}
_SIDE_KEYS = {"type", "annotations", "citations", "cache_control", "_meta"}  # of a part of text, beside its text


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
            return whole_characters("".join(map(str, parts)))
    if isinstance(value, str | int | float):
        return whole_characters(value) if isinstance(value, str) else json.dumps(value)
    raise InputError(f"{what} must be text, not {brief(value)}.")


def whole_characters(text: str) -> str:
    """Return the text, unless it holds half an emoji, as JSON may after a careless cut. No tokenizer takes that."""
    if not text.isascii() and SURROGATE.search(text):
        raise InputError("the text holds half of a surrogate pair, which is no character.")
    return text


def _text_of_part(part: JsonObject) -> object:
    return _held_by(part, _TEXT_KEYS) if _kind_of(part) == "text" else None


def _kind_of(part: object) -> str | None:
    """What a message's part holds, as `_PARTS` calls it."""
    if not isinstance(part, dict):
        return None
    return "reasoning" if part.get("thought") is True else _PARTS.get(str(part.get("type", "text")))


def _held_by(part: JsonObject, keys: tuple[str, ...], default: object = None) -> object:
    return next((part[key] for key in keys if part.get(key) is not None), default)


def _as_parts(content: object) -> list[Any]:
    """Return the parts of a turn's content. A single object is a part only if it has a type."""
    if isinstance(content, dict) and "type" in content:
        return [content]
    return content if isinstance(content, list) else []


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
        turns += [_turn(piece, number) for piece in _with_parts_sorted(fields, number)]
    return turns


def read_tools(value: object) -> list[JsonObject] | None:
    tools = as_list(value, "tools")
    if not all(isinstance(tool, dict) for tool in tools):
        raise InputError(f"each of the tools must be an object, not {brief(tools)}.")
    return [tool if "function" in tool else _function(tool) for tool in tools] or None


def _function(tool: JsonObject) -> JsonObject:
    renamed = {"parameters" if key == "input_schema" else key: value for key, value in tool.items()}  # Anthropic's word
    return {"type": "function", "function": renamed}


def _with_parts_sorted(fields: JsonObject, number: int) -> list[JsonObject]:
    """Move a turn's parts of reasoning and calls into its fields. Parts with tool results become turns before it."""
    content = next((fields[name] for name in _CONTENT if name in fields), None)
    parts = _as_parts(content)
    if _ROLES.get(_role_of(fields)) == "tool" or _role_of(fields) == "function_call" or not any(map(_kind_of, parts)):
        return [fields | {"content": content}]
    thoughts, calls, results = ([p for p in parts if _kind_of(p) == kind] for kind in ("reasoning", "call", "result"))
    rest = [part for part in parts if _kind_of(part) not in ("reasoning", "call", "result")]
    turn = fields | {"content": rest}
    thought = (as_text(_held_by(part, _TEXT_KEYS + _REASONING, ""), f"turn {number}") for part in thoughts)
    if reasoning := "".join(thought):
        turn[_REASONING[0]] = reasoning
    if calls:
        turn["tool_calls"] = [call for part in calls for call in as_list(part.get("value", part), "a tool call")]
    before: list[JsonObject] = []
    for part in results:
        ids = [part[key] for key in ("tool_use_id", "tool_call_id", "call_id") if key in part]
        result = {"role": "tool", "content": _held_by(part, (*_TEXT_KEYS, "output"), "")}
        before.append(result | ({"tool_call_id": ids[0]} if ids else {}))
    return [*before, turn] if rest or calls or not results else before


def _role_of(fields: JsonObject) -> str:
    return str(fields.get("role", fields.get("from", ""))).strip().lower()


def _tool_result(content: object, what: str) -> str:
    """Return a result as text. Typed parts are read as in any turn, and any other value is written as JSON."""
    parts = _as_parts(content)
    if parts and all(map(_is_a_typed_part, parts)):
        return as_text(parts, what)
    return content if isinstance(content, str) else json.dumps(content, ensure_ascii=False, default=str)


def _is_a_typed_part(value: object) -> bool:
    """Tell a message's part from a tool's own data, which may also have a field named type."""
    if not isinstance(value, dict) or "type" not in value:
        return False
    keys = {key for key in value if value[key] is not None} - _SIDE_KEYS
    if _kind_of(value) == "media":
        return bool(keys & _MEDIA_KEYS)
    return _kind_of(value) == "text" and len(keys) == 1 and keys <= set(_TEXT_KEYS)


def _turn(fields: JsonObject, number: int) -> Turn:
    role, content = _role_of(fields), fields["content"]
    if not role:
        raise InputError(f"turn {number} has no role.")
    if role not in _ROLES:
        raise unknown("role", role, ("system", "user", "assistant", "tool"))
    calls = as_list(fields.get("tool_calls", fields.get("function_call", [])), "tool_calls")
    if role == "function_call":
        calls, content = as_list(content, f"the call in turn {number}"), ""
    if content is None and not calls and not any(fields.get(name) for name in _REASONING):
        raise InputError(f"turn {number} has no content.")
    if _ROLES[role] == "tool":
        content = _tool_result(content, f"turn {number}")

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
    arguments = function.get("arguments", function.get("input", {}))
    if isinstance(arguments, str):  # as OpenAI writes them; a template would quote them a second time
        arguments = next(iter(as_list(arguments, "the arguments of a tool call")), {})
    call = ToolCall(type="function", function={"name": as_text(function["name"], "a name"), "arguments": arguments})
    return call | {"id": str(fields["id"])} if "id" in fields else call
