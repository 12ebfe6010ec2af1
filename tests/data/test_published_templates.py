"""Labels under the chat templates of published models, as TRL ships them, and messages that come in typed parts."""

import importlib.util
import re
from pathlib import Path

import pytest

from hf_longctx import InputError
from hf_longctx.data.encode import Encoder
from hf_longctx.data.shapes import recognise
from tests.helpers import tokenizer

TOOLS = [{"name": name, "description": "Times.", "parameters": {"properties": {}}} for name in ("ferry", "bus")]


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name):
    return {"id": name.ljust(9, "0"), "function": {"name": name, "arguments": {"pier": "north"}}}


def published(name, may_omit=False):
    trl = importlib.util.find_spec("trl")
    if not trl or not (path := Path(trl.origin).with_name("chat_templates") / f"{name}.jinja").is_file():
        pytest.skip("needs the chat templates that TRL ships")
    words = tokenizer()
    words.chat_template = path.read_text(encoding="utf-8")
    control = re.findall(r'<\|[\w"]+\|?>|<\w+\|>|\[/?[A-Z_]{4,}\]', words.chat_template)
    words.add_special_tokens({"extra_special_tokens": sorted(set(control)), "bos_token": "<start>"})
    return Encoder(words, may_omit)


def text_and_labels(encoder, turns, tools=None):
    ids, labels = encoder.encode(recognise({"messages": turns, "tools": tools}, {})[1])
    return encoder.tokenizer.decode(ids), encoder.tokenizer.decode([label for label in labels if label != -100])


def test_an_answer_of_gpt_oss_spans_its_reasoning_and_its_reply():
    turns = [turn("user", "Open?"), turn("assistant", "Yes."), turn("user", "When?")]
    turns += [turn("assistant", "Noon.", thinking="Daily.")]
    assert text_and_labels(published("gptoss"), turns)[1] == (
        "<|channel|>final<|message|>Yes.<|end|>"
        "<|channel|>analysis<|message|>Daily.<|end|><|start|>assistant<|channel|>final<|message|>Noon.<|return|>"
    )


@pytest.mark.parametrize("name", ["gptoss", "gemma4", "diffusion_gemma", "llama3_1", "qwen3", "glm4moe"])
def test_every_call_and_answer_is_taught_and_no_result(name):
    results = [turn("tool", f"RESULT {tool}", tool_call_id=call(tool)["id"], name=tool) for tool in ("ferry", "bus")]
    turns = [turn("user", "ASKED"), turn("assistant", "", tool_calls=[call("ferry"), call("bus")]), *results]
    turns += [turn("assistant", "Noon."), turn("user", "ASKED again"), turn("assistant", "Yes.", thinking="Sure.")]
    text, taught = text_and_labels(published(name, may_omit=True), turns, TOOLS)
    assert text.count("RESULT") == 2 and re.search("ferry.*north.*bus.*north.*Noon.*Yes", taught, re.DOTALL)
    assert not re.search(r"ASKED|RESULT|response:|response\|>", taught)


@pytest.mark.parametrize("name", ["gptoss", "qwen3", "glm4moe"])
def test_every_thought_and_answer_is_taught_once(name):
    turns = [turn("user", "ASKED"), turn("assistant", "", tool_calls=[call("ferry")], thinking="STEP1")]
    turns += [turn("tool", "RESULT"), turn("assistant", "STEP3", thinking="STEP2")]
    turns += [turn("user", "ASKED"), turn("assistant", "STEP5", thinking="STEP4")]
    encoder = published(name)
    rounds = encoder.rounds(recognise({"messages": turns, "tools": TOOLS}, {})[1])
    taught = encoder.tokenizer.decode([label for chat in rounds for label in encoder.encode(chat).labels if label >= 0])
    assert re.findall(r"STEP\d|ASKED|RESULT", taught) == [f"STEP{number}" for number in range(1, 6)]


@pytest.mark.parametrize("name", ["gemma4", "gemma4_training"])
def test_gemma_4_learns_to_end_a_call_and_to_go_on_after_its_result(name):
    turns = [turn("user", "q"), turn("assistant", "Wait.", tool_calls=[call("ferry")])]
    turns += [turn("tool", "departs", tool_call_id=call("ferry")["id"])]
    turns += [turn("assistant", "b"), turn("user", "r"), turn("assistant", "c")]
    written = '<|tool_call>call:ferry{pier:<|"|>north<|"|>}<tool_call|><|tool_response>'
    assert text_and_labels(published(name), turns)[1] == f"{written}Wait.<turn|>\nb<turn|>c<turn|>"


@pytest.mark.parametrize(
    ("name", "ending"), [("gptoss", "<|channel|>final<|message|>It is"), ("qwen3", "</think>\n\nIt is")]
)
def test_a_lead_in_lies_in_the_final_answer(name, ending):
    encoder = published(name)
    head, tail = map(encoder.tokenizer.decode, encoder.frame("Read: ", " When?", chat=True, lead_in="It is"))
    assert head.endswith("Read: ") and tail.startswith(" When?") and tail.endswith(ending)


def text(value):
    return {"type": "text", "text": value}


THOUGHT = [turn("assistant", "Yes.", reasoning="Calm.")]
CALLED = [turn("assistant", "", tool_calls=[call("ferry")]), turn("tool", "noon", tool_call_id="ferry0000")]
USE = {"type": "tool_use", "id": "ferry0000", "name": "ferry", "input": {"pier": "north"}}
RESULT = {"type": "tool_result", "tool_use_id": "ferry0000", "content": [text("noon")]}


@pytest.mark.parametrize(
    ("typed", "plain"),
    [([turn(role, [text("a"), text("b")])], [turn(role, "ab")]) for role in ("system", "user", "assistant", "tool")]
    + [
        ([turn("tool", [text("a") | {"page": 2}])], [turn("tool", '[{"type": "text", "text": "a", "page": 2}]')]),
        ([turn("tool", {"type": "video", "id": 2})], [turn("tool", '{"type": "video", "id": 2}')]),
        ([turn("tool", text("a"))], [turn("tool", "a")]),
        ([turn("tool", [{"type": "boat"}, {"text": "a"}])], [turn("tool", '[{"type": "boat"}, {"text": "a"}]')]),
        ([turn("assistant", [{"type": "reasoning", "value": "Calm."}, text("Yes.")])], THOUGHT),
        ([turn("assistant", [{"type": "thinking", "thinking": "Calm.", "signature": "x"}, text("Yes.")])], THOUGHT),
        ([turn("assistant", [{"type": "thinking", "thinking": [text("Calm.")]}, text("Yes.")])], THOUGHT),
        ([{"role": "model", "parts": [{"text": "Calm.", "thought": True}, {"text": "Yes."}]}], THOUGHT),
        ([turn("assistant", [USE]), turn("user", [RESULT, text("So?")])], [*CALLED, turn("user", "So?")]),
        ([turn("assistant", [USE]), turn("user", [RESULT])], CALLED),
    ],
)
def test_typed_parts_give_the_plain_turns(typed, plain):
    assert recognise({"messages": typed}, {}) == recognise({"messages": plain}, {})


@pytest.mark.parametrize("role", ["user", "tool"])
def test_a_picture_is_refused_in_any_role(role):
    with pytest.raises(InputError, match="must be text"):
        recognise({"messages": [turn(role, [text("See"), {"type": "image", "data": "QUJD"}])]}, {})
