"""Rewrites a chat for a template that would refuse it, or drop a part of it."""

import itertools
import json

from hf_longctx.data.chats.turns import Turn
from hf_longctx.data.shapes import Chat


def calls_as_text(chat: Chat) -> Chat:
    """Write each tool call into its answer, as JSON."""
    turns = []
    for turn in chat.turns:
        calls = [f"<tool_call>{_json(call['function'])}</tool_call>" for call in turn.get("tool_calls", [])]
        written = turn | {"content": "\n".join(filter(None, [turn["content"], *calls]))}
        written.pop("tool_calls", None)
        turns.append(written)
    return Chat(turns, chat.tools)


def tools_as_text(chat: Chat) -> Chat:
    """Write the list of tools into the system turn, as JSON."""
    turns = list(chat.turns)
    system = [turns.pop(0)["content"]] if turns and turns[0]["role"] == "system" else []
    listing = f"<tools>{_json([tool['function'] for tool in chat.tools or []])}</tools>"
    return Chat([{"role": "system", "content": "\n\n".join([*system, listing])}, *turns])


def one_call_a_turn(chat: Chat) -> Chat:
    """Give each of a turn's tool calls a turn of its own, which its result follows."""
    turns: list[Turn] = []
    waiting: list[Turn] = []  # the calls that are not yet placed
    for turn in chat.turns:
        if turn["role"] != "tool":
            turns += waiting
            waiting = []
        elif waiting and turns[-1]["role"] == "tool":
            turns.append(waiting.pop(0))
        calls = turn.get("tool_calls", [])
        turns.append(turn | {"tool_calls": calls[:1]} if calls else turn)
        waiting += [Turn(role="assistant", content="", tool_calls=[c], weight=turn.get("weight", 1)) for c in calls[1:]]
    turns += waiting
    return Chat(turns, chat.tools)


def as_the_users(chat: Chat, role: str) -> Chat:
    """Give the turns of a role to the user, joined to any of the user's own beside them."""
    turns: list[Turn] = []
    for turn in chat.turns:
        turn = {"role": "user", "content": turn["content"]} if turn["role"] == role else turn
        if turns and turn["role"] == turns[-1]["role"] == "user":
            turn = turn | {"content": f"{turns.pop()['content']}\n\n{turn['content']}"}
        turns.append(turn)
    return Chat(turns, chat.tools)


def alternating(chat: Chat) -> Chat:
    """Join neighbouring turns of one side, for a template that takes only a user and an assistant by turns."""
    turns: list[Turn] = [{"role": "user", "content": ""}]
    for turn in chat.turns:
        last = turns[-1]
        if (turn["role"] == "assistant") != (last["role"] == "assistant"):
            turns.append(turn | {"role": "assistant" if last["role"] == "user" else "user"})
            continue
        last["content"] = "\n\n".join(filter(None, [last["content"], turn["content"]]))
        if "tool_calls" in turn:
            last["tool_calls"] = last.get("tool_calls", []) + turn["tool_calls"]
        if not turn.get("weight", 1):
            last["weight"] = 0
    return Chat(turns, chat.tools)


def rounds(chat: Chat, cuts: list[int]) -> list[Chat]:
    """Make a chat that ends at each cut, and one that is whole. Each teaches only the answers after the cut before."""
    untaught = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in chat.turns]
    bounds = itertools.pairwise([0, *cuts, len(chat.turns)])
    return [Chat(untaught[:begin] + chat.turns[begin:end], chat.tools) for begin, end in bounds]


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
