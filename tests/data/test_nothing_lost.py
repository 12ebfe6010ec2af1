"""Every piece of a record reaches the model, or the log says that it does not."""

import json
import random

import pytest
from transformers import AutoTokenizer

import hf_longctx as lc
from hf_longctx.data import encode
from hf_longctx.data.reading.read import read_file
from hf_longctx.data.shapes import recognise
from tests.data.test_masks import CHATML, TURNS, encoder, short
from tests.helpers import SMOL, tokenizer

pytestmark = pytest.mark.usefixtures("datasets_cache")

CALL = {"role": "assistant", "content": "", "tool_calls": [{"name": "ferry", "arguments": {"pier": "north"}}]}
TOOL_CHAT = [TURNS[0], CALL, {"role": "tool", "content": "departs"}, TURNS[3]]
PROMPT = "{{ '<s>assistant\\n' * add_generation_prompt }}"
THINKS = (
    "{% for m in messages %}<s>{{ m.role }}\n{% if loop.last and m.role == 'assistant' %}({{ m.thinking }}){% endif %}"
    "{{ m.content }}<end>\n{% endfor %}" + PROMPT
)


def labelled(record, template=CHATML):
    using = encoder(template)
    return short(record, using), " ".join(sorted(using.notes))


def documents(source, **options):
    words = tokenizer()
    return [words.decode(row["input_ids"]) for row in lc.load_documents(source, words, **options)]


def taught(turns, template, **options):
    """The labelled text of each document that a chat gives."""
    words = encoder(template).tokenizer
    rows = lc.load_documents([{"messages": turns}], words, **options)
    return [words.decode([label for label in row["labels"] if label >= 0]) for row in rows]


@pytest.mark.parametrize("field", ["reasoning_content", "thinking", "reasoning"])
def test_reasoning_is_taught_from_its_opening(field):
    last = {"messages": [TURNS[0], TURNS[1] | {field: "calm"}]}
    assert labelled(last, THINKS) == ("user q. assistant {(calm)a.}", "")


@pytest.mark.parametrize("streaming", [False, True])
def test_reasoning_that_shows_only_in_the_last_round_is_taught_in_every_round(streaming, caplog):
    turns = [TURNS[0], TURNS[1] | {"thinking": "calm"}, TURNS[2], TURNS[3] | {"thinking": "calm"}, *TURNS[:2]]
    assert taught(turns, THINKS, streaming=streaming) == ["(calm)a<end>", "(calm)b<end>", "()a<end>"]
    assert streaming or "in 1 of 1 records" in caplog.text
    turns[1] |= {"weight": 0}
    assert taught(turns[:4], THINKS) == ["(calm)b<end>"]


CUTS = CHATML.replace("m.content", "m.content.split('</think>')[-1]")
CALLS = CHATML.replace("m.content", "(m.tool_calls[0].function.values() | join if m.tool_calls else m.content)")


@pytest.mark.parametrize(
    ("answer", "template", "kind", "rest"),
    [
        (TURNS[1] | {"thinking": "q"}, CHATML, "reasoning", "a"),  # the text has a "q" by chance
        (TURNS[1] | {"content": "<think>calm</think>yes"}, CUTS, "reasoning", "yes"),
        (CALL | {"content": "Wait."}, CALLS, "remarks beside tool calls", "ferry{'pier': 'north'}"),
    ],
)
def test_what_the_template_has_no_place_for_is_left_out_only_when_asked(answer, template, kind, rest, caplog):
    turns = [TURNS[0], answer, *TURNS[2:]]
    for objective in ("sft", "pretrain"):
        with pytest.raises(lc.InputError, match=f"no place for this chat's {kind}.*--skip-bad-rows"):
            taught(turns, template, objective=objective)
    assert taught(turns, template, skip_bad_rows=True) == [f"{rest}<end>b<end>"]
    assert f"in 1 of 1 records, the chat template leaves out some {kind}" in caplog.text


def test_roles_that_the_template_passes_over_become_the_users():
    two_roles = CHATML.replace("in messages", "in messages if m.role in ['user', 'assistant']")
    text, notes = labelled({"system": "brief", "messages": TOOL_CHAT}, two_roles)
    assert text.startswith("user brief  q. assistant {") and text.endswith("} user departs. assistant {b.}")
    assert "system text" in notes and "tool results" in notes and "leaves out" not in notes


def test_a_template_that_counts_only_answers_without_calls():
    template = (
        "{% for m in messages if m.role != 'tool' and not m.tool_calls %}"
        "{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('turns') }}{% endif %}{% endfor %}"
        "{% for m in messages %}{% if m.role != 'assistant' %}[{{ m.content }}]{% else %}{{ m.content }}"
        "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments.pier }}{% endfor %}<end>{% endif %}"
        "{% endfor %}"
    )
    assert labelled({"messages": TOOL_CHAT}, template) == ("[q]{ferrynorth.}[departs]{b.}", "")


INLINE = (  # as Gemma 4's: results follow their call inside the model's turn, and the answer goes on after them
    "{% for m in messages %}{% set before = loop.previtem.role if loop.previtem %}"
    "{% if m.role == 'tool' %}{{ '<in>' * (before == 'tool') }}r:{{ m.content }}<out>{% else %}"
    "{% if before != 'tool' or m.role == 'user' %}<s>{{ m.role }}\n{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments.pier }}{% endfor %}"
    "{{ '<in>' if m.tool_calls else '<end>\n' }}{% endif %}{% endfor %}"
)


@pytest.mark.parametrize(
    ("turns", "wanted"),
    [
        ([*TOOL_CHAT, *TURNS[2:]], "{ferrynorth<IN>}r:departs<OUT>{b.} user r. assistant {b.}"),
        ([*TOOL_CHAT[:3], *TOOL_CHAT[2:]], "{ferrynorth<IN>}r:departs<OUT><IN>r:departs<OUT>{b.}"),
        ([TURNS[0], CALL | {"weight": 0}, *TOOL_CHAT[2:]], "ferrynorth<IN>r:departs<OUT>{b.}"),
        (TOOL_CHAT[:3], "{ferrynorth<IN>}r:departs<OUT>"),
    ],
)
def test_tool_results_inside_an_answer_are_no_labels(turns, wanted):
    vocabulary = encoder(INLINE).tokenizer
    vocabulary.add_tokens(["<in>", "<out>"], special_tokens=True)
    vocabulary.add_special_tokens({"extra_special_tokens": ["<s>", "<in>", "<out>"]})
    using = encode.Encoder(vocabulary)
    assert short({"messages": turns}, using) == f"user q. assistant {wanted}" and not using.notes


def test_tool_results_between_plain_tags_are_no_labels():
    text, _ = labelled({"messages": [*TOOL_CHAT[:3], *TOOL_CHAT[2:]]}, INLINE + PROMPT)
    assert text == "user q. assistant {ferrynorth<in>}r:departs<out><in>r:departs<out>{b.}"


def test_a_chat_of_which_the_template_drops_a_turn_is_refused():
    with pytest.raises(lc.InputError, match="leaves out some of this chat's questions"):
        labelled(
            {"messages": [TURNS[0] | {"content": "first"}, *TURNS[2:]]}, CHATML.replace("messages", "messages[-2:]")
        )
    shouts = CHATML.replace("m.content", "m.content.replace('!', '.')")
    assert labelled({"messages": [TURNS[0] | {"content": "q!"}, TURNS[1]]}, shouts) == ("user q.. assistant {a.}", "")


def test_an_answer_that_only_the_next_turn_ends():
    unclosed = "{% for m in messages %}{{ '<s>' if m.role == 'assistant' else '<end>' }}{{ m.content }}{% endfor %}"
    assert labelled({"messages": TURNS}, unclosed) == (".q{a.}r{b.}", "")
    assert "learn to stop" in labelled({"messages": TURNS}, CHATML.replace("<s>", "#").replace("<end>", ";"))[1]


def test_generation_marks_that_miss_the_answer_are_not_trusted():
    marked = CHATML.replace("\n{{", "\n{% if m.role == 'assistant' %}{% generation %}{% endgeneration %}{% endif %}{{")
    assert labelled({"messages": TURNS[:2]}, marked)[0] == "user q. assistant {a.}"


@pytest.mark.parametrize("switch", [{"train": False}, {"loss": "false"}, {"loss_weight": 0.0}, {"training": 0}])
def test_a_turn_that_is_switched_off(switch):
    assert short({"messages": [TURNS[0], TURNS[1] | switch, *TURNS[2:]]}).endswith("a. user r. assistant {b.}")


@pytest.mark.parametrize(
    "record",
    [
        {"messages": str(TURNS[:2])},
        {"prompt": str(TURNS[:1]), "completion": str([{"content": "a", "role": "assistant"}])},
        {"messages": [turn | {"content": [{"type": "text", "value": turn["content"]}]} for turn in TURNS[:2]]},
        {"prompt": "q", "completion": "a", "system": ""},
        {"prompt": "q", "completion": "a", "System": None},
        {"instruction": "q", "input": float("nan"), "output": "a"},
    ],
)
def test_spellings_of_one_chat(record):
    assert short(record) == "user q. assistant {a.}"


def test_a_completion_that_is_json_stays_text():
    assert recognise({"prompt": "q", "completion": '[{"name": "x", "role": "cook"}]'}, {})[1].completion[:3] == '[{"'


def test_the_older_list_of_functions():
    assert recognise({"messages": TURNS, "functions": [{"name": "f"}]}, {})[1].tools[0]["function"] == {"name": "f"}


def test_a_pairs_question():
    pair = recognise({"input": "How far?", "chosen": "It is near.", "rejected": "It is wet."}, {})[1]
    assert [turn["content"] for turn in pair.chosen.turns] == ["How far?", "It is near."]
    start = "\n\nHuman: When?\n\nAssistant:"
    pair = recognise({"chosen": f"{start} It is at noon.", "rejected": f"{start} It is at random."}, {})[1]
    assert pair.chosen == (start, " It is at noon.")


@pytest.mark.parametrize("record", [{"text": ["One", "Two"]}, {"instruction": "q", "output": ["noon", "twelve"]}])
def test_texts_are_not_glued(record):
    with pytest.raises(lc.InputError, match="a list of 2 texts"):
        recognise(record, {})


def test_tokens_with_a_masked_prompt_count_as_a_chat():
    records = [{"input_ids": [5, 6, 7], "labels": labels} for labels in ([-100, -100, 7], [-100, 6, 7])]
    assert list(lc.load_documents(records, tokenizer())["is_chat"]) == [True, False]


def test_a_nested_field(caplog):
    assert documents([{"Page": {"body": "x"}}], columns={"text": "page.body"}) == ["x<end>"] and not caplog.text


@pytest.mark.parametrize("streaming", [False, True])
def test_notes_come_on_every_load(streaming, tmp_path, caplog):
    records = [{"text": "a<end>", "replies": [{"text": "b"}]}, {"messages": [TURNS[0], TURNS[1] | {"mask": 1}]}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    for _ in range(2):
        caplog.clear()
        documents(tmp_path / "a.jsonl", streaming=streaming)
        assert all(words in caplog.text for words in ('"replies"', '"messages.mask"', "formatted already"))


def test_only_arrows_nulls_are_dropped(tmp_path):
    datasets = pytest.importorskip("datasets")
    calls = [[{"name": "f", "arguments": arguments}] for arguments in ({"x": 1}, {"y": None, "z": 2})]
    records = [{"messages": [TURNS[0] | {"tool_calls": []}, CALL | {"tool_calls": call}]} for call in calls]
    table = datasets.Dataset(pytest.importorskip("pyarrow").Table.from_pylist(records))
    table.to_parquet(tmp_path / "a.parquet")
    assert "null" in documents(records)[1]
    for source in (table, tmp_path / "a.parquet"):
        assert '{"x": 1}' in documents(source)[0] and "null" not in "".join(documents(source))


@pytest.mark.parametrize(
    ("body", "wanted"),
    [
        ('"I am\tJe suis\nhere."\tici\n', [['"I am', "Je suis"], ['here."', "ici"]]),
        ('"Yes," he said.\t"Oui"\n', [['"Yes," he said.', '"Oui"']]),
        ('"He said ""yes""."\toui\n', [['He said "yes".', "oui"]]),
        ('"two\nlines"\toui\n', [["two\nlines", "oui"]]),
    ],
)
def test_quotation_marks_in_a_table_with_tabs(body, wanted, tmp_path):
    (tmp_path / "a.tsv").write_text("en\tfr\n" + body)
    assert [list(record.values()) for _, record in read_file(tmp_path / "a.tsv")] == wanted


def test_a_long_text_gets_the_tokens_of_one_pass(monkeypatch):
    for name, value in {"encode.WINDOW": 700, "tokenise.WINDOW": 700, "tokenise._OVERLAP": 100}.items():
        monkeypatch.setattr(f"hf_longctx.data.{name}", value)
    words = ["tide", " the", "\n\n", " ", "1234", "日本語", "🙂", "=" * 900, " " * 333, "<|endoftext|>"]
    text = "".join(random.Random(0).choices(words, [50] * 7 + [1] * 3, k=4000))
    for starts in (False, True):
        vocabulary = AutoTokenizer.from_pretrained(f"{SMOL}-Instruct", add_bos_token=starts)
        using, whole = encode.Encoder(vocabulary), vocabulary(text, split_special_tokens=True)["input_ids"]
        assert using.texts([text]) == [whole + using.end] and using.prompt(text, chat=False) == whole
        assert using.count(text, 10**6) == len(using.begins(text)) == len(whole) - starts
        assert 100 < using.count(text, 100) < 1000
    turns = [{"role": "user", "content": text.replace("<|endoftext|>", "")}]
    wanted = vocabulary.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)
    assert using.chat_prompt([turns[0]["content"]]) == wanted


def test_linked_folders_are_read_once(tmp_path):
    for name in ("data", "elsewhere"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.txt").write_text(name)
    (tmp_path / "data" / "linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data" / "loop").symlink_to(tmp_path / "data")
    assert documents(tmp_path / "data") == ["data<end>", "elsewhere<end>"]
