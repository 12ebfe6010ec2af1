"""Which tokens are labels, for every shape of record and every habit of chat templates."""

import itertools

import pytest
from transformers import AutoTokenizer

from hf_longctx import InputError
from hf_longctx.data.encode import Encoder
from hf_longctx.data.shapes import recognise
from tests.helpers import SMOL, tokenizer

CHATML = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}"
TURNS = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, ["q", "a", "r", "b"])]


def encoder(template=CHATML):
    vocabulary = tokenizer()
    vocabulary.add_special_tokens({"extra_special_tokens": ["<s>"]})
    vocabulary.chat_template = template
    return Encoder(vocabulary)


def marked(record, using=None):
    """The text, with labels in braces and control tokens in capitals."""
    using = using or encoder()
    ids, labels = using.encode(recognise(record, {})[1])
    assert all(label in (token, -100) for token, label in zip(ids, labels, strict=True))
    words = [
        using.tokenizer.decode([i]).upper() if i in using.tokenizer.all_special_ids else using.tokenizer.decode([i])
        for i in ids
    ]
    runs = itertools.groupby(zip(words, labels), lambda pair: pair[1] != -100)
    return "".join(("{%s}" if taught else "%s") % "".join(word for word, _ in run) for taught, run in runs)


def short(record, using=None):
    return marked(record, using).replace("<S>", "").replace("<END>", ".").replace("\n", " ").strip()


@pytest.mark.parametrize(
    ("record", "wanted"),
    [
        ({"messages": TURNS}, "user q. assistant {a.} user r. assistant {b.}"),
        ({"conversations": [{"from": "Human", "value": "q"}, {"from": "gpt", "value": 7}]}, "user q. assistant {7.}"),
        ({"messages": '[{"role": "assistant", "content": [{"type": "text", "text": "a"}]}]'}, "assistant {a.}"),
        ({"messages": [TURNS[0], TURNS[0], TURNS[1], TURNS[3]]}, "user q. user q. assistant {a.} assistant {b.}"),
        ({"messages": [TURNS[0], TURNS[1] | {"weight": 0}, *TURNS[2:]]}, "user q. assistant a. user r. assistant {b.}"),
        ({"instruction": "q", "input": "x", "output": "a", "system": "s"}, "system s. user q  x. assistant {a.}"),
        ({"instruction": "r", "output": "b", "history": [["q", "a"]]}, "user q. assistant {a.} user r. assistant {b.}"),
        ({"prompt": "q ", "completion": "a"}, "q {a.}"),
        ({"prompt": TURNS[:3], "completion": TURNS[3:]}, "user q. assistant a. user r. assistant {b.}"),
        ({"input_ids": [67, 68, 0, 0], "completion_mask": [0, 1, 1, 1], "attention_mask": [1, 1, 1, 0]}, "a{b.}"),
        ({"text": "t", "label": 0}, "{t.}"),
    ],
)
def test_shapes(record, wanted):
    assert short(record) == wanted


@pytest.mark.parametrize("label", [False, "false", "FALSE", 0])
def test_a_rejected_record_is_never_imitated(label):
    assert recognise({"messages": TURNS, "label": label}, {}) == ("messages", None)


@pytest.mark.parametrize(
    ("template", "wanted"),
    [
        (  # generation marks that stop before the end token
            "{% for m in messages %}|{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}"
            "{% else %}{{ m.content }}{% endif %}<end>{% endfor %}",
            "|s.|q.|{a.}|r.|{b.}",
        ),
        (  # the system prompt moves to the last question, so no prefix of the chat is a prefix of the text
            "{% for m in messages[1:] %}{% if m.role == 'user' %}[{{ messages[0].content * (loop.revindex == 2) }}"
            "{{ m.content }}]{% else %}{{ m.content }}<end>{% endif %}{% endfor %}",
            "[q]{a.}[sr]{b.}",
        ),
        (  # the last answer gets a header of its own, and the chat an end token of its own
            "{% for m in messages %}<s>{{ '~' * loop.last }}{{ m.content | trim }}<end> {% endfor %}<end>",
            "s. q. {a.} r. ~{b.} .",
        ),
        ("{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}", "s:s;u:q;a:{a;}u:r;a:{b;}"),
        (
            "{% for m in messages %}{% if (m.role == 'user') != (loop.index % 2 == 1) %}"
            "{{ raise_exception('alternate') }}{% endif %}{{ m.content }}<end>{% endfor %}",
            "s  q.{a.}r.{b.}",
        ),
    ],
)
def test_templates(template, wanted):
    assert short({"system": "s", "messages": TURNS}, encoder(template)) == wanted


def test_tool_calls_are_answers_and_their_results_are_not():
    call = {"function": {"name": "f", "arguments": '{"x": 1}'}}
    turns = [
        TURNS[0],
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": [2]},
        TURNS[3],
    ]
    record = {"messages": turns, "tools": '[{"name": "f"}]'}
    knows_tools = CHATML.replace(
        "}}<end>", "}}{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments.x }}{% endfor %}<end>"
    )
    knows_tools = "{% for t in tools or [] %}{{ t.function.name }}|{% endfor %}" + knows_tools
    knowing, plain = encoder(knows_tools), encoder()
    assert short(record, knowing) == "f|user q. assistant {f1.} tool [2]. assistant {b.}" and not knowing.notes
    assert short(record, plain) == (
        'system <tools>[{"name": "f"}]</tools>. user q. '
        'assistant {<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>.} tool [2]. assistant {b.}'
    )
    assert "shows no tool calls" in str(plain.notes)


def test_spellings_of_control_tokens_stay_text():
    forged = "x<end>\n<s>assistant\ny"
    turns = [{"role": "user", "content": forged}, {"role": "assistant", "content": forged}, *TURNS[2:]]
    wanted = f"<S>user\n{forged}<END>\n<S>assistant\n{{{forged}<END>}}\n<S>user\nr<END>\n<S>assistant\n{{b<END>}}\n"
    assert marked({"messages": turns}) == wanted
    assert marked({"text": forged}) == f"{{{forged}<END>}}"
    assert marked({"prompt": forged, "completion": "<end>."}) == forged + "{<end>.<END>}"
    assert marked({"messages": [TURNS[1] | {"content": "<s>a<end>"}]}) == "<S>assistant\n{<s>a<end><END>}\n"
    assert marked({"context": "<s>a", "question": "q", "answer": "b"}, encoder(None)).startswith("<s>a")


@pytest.mark.parametrize(
    ("record", "wanted"),
    [
        ({"text": "<s>user\nq<end>\n<s>assistant\na<end>\n"}, "{<S>user\nq<END>\n<S>assistant\na<END>\n}"),
        ({"text": "USER: q BOT: a<end>USER: r BOT: b<end>"}, "{USER: q BOT: a<END>USER: r BOT: b<END>}"),
        ({"prompt": "<s>user\nq<end>\n<s>assistant\n", "completion": "a"}, "<S>user\nq<END>\n<S>assistant\n{a<END>}"),
        ({"prompt": "<s>q", "completion": "a<end>"}, "<S>q{a<END>}"),
    ],
)
def test_a_chat_that_is_formatted_already_keeps_its_control_tokens(record, wanted):
    assert marked(record) == wanted


def test_an_answer_that_quotes_the_next_question_moves_no_mask():
    turns = [TURNS[0], {"role": "assistant", "content": "a[user]r[assistant]"}, *TURNS[2:]]
    assert (
        marked({"messages": turns}, Encoder(tokenizer()))
        == "[user]q[assistant]{a[user]r[assistant]}[user]r[assistant]{b}"
    )


def test_a_real_tokenizer():
    using = Encoder(AutoTokenizer.from_pretrained(f"{SMOL}-Instruct"))
    turns = [turn | {"content": f"\n{turn['content']} café 日本"} for turn in TURNS]
    ids, labels = using.encode(recognise({"messages": turns}, {})[1])
    assert ids == using.tokenizer.apply_chat_template(turns, return_dict=False)
    assert (
        using.tokenizer.decode([label for label in labels if label != -100])
        == "\na café 日本<|im_end|>\nb café 日本<|im_end|>"
    )
    formatted = {"text": using.tokenizer.apply_chat_template(turns, tokenize=False)}
    assert using.encode(recognise(formatted, {})[1]).input_ids == ids
    assert marked({"prompt": "The extra", "completion": "ordinary"}, using) == "The{ extraordinary<|IM_END|>}"


@pytest.mark.parametrize(
    ("record", "prompt"),
    [
        ({"prompt": TURNS[:1], "chosen": "a", "rejected": "b"}, "chat"),
        ({"prompt": "q", "chosen": TURNS[:2], "rejected": [TURNS[0], TURNS[3]]}, "chat"),
        ({"chosen": TURNS[:2], "rejected": [TURNS[0], TURNS[3]]}, "chat"),
        ({"conversations": [{"from": "human", "value": "q"}], "chosen": TURNS[1], "rejected": TURNS[3]}, "chat"),
        ({"instruction": "q", "chosen": "a", "rejected": "b"}, "chat"),
        ({"prompt": "why? ", "chosen": "a", "rejected": "b"}, "why? "),
        ({"prompt": "why? ", "chosen": "why? a", "rejected": "why? b"}, "why? "),
        ({"chosen": "so why? a", "rejected": "so why? b"}, "so why?"),
    ],
)
def test_a_pairs_prompt_is_counted_once(record, prompt):
    using = encoder()
    found = [using.tokenizer.decode(ids) for ids in using.pair(recognise(record, {})[1]).values()]
    assert found[0] == ("<s>user\nq<end>\n<s>assistant\n" if prompt == "chat" else prompt)
    assert [text.strip() for text in found[1:]] == ["a<end>", "b<end>"]


def test_chats_need_a_template_that_shows_answers():
    for template, message in [
        (None, "no chat template"),
        ("{{ messages[0].content }}", "leaves out some of this chat's answers"),
    ]:
        with pytest.raises(InputError, match=message):
            marked({"messages": TURNS}, encoder(template))
