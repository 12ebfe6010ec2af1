"""A text is read once, and each question gets the answer that it gets alone."""

import io

import pytest
import torch

import hf_longctx as lc
from hf_longctx.evaluation import Question, Reader, compress
from tests.helpers import EVERY_KIND, KINDS, tiny, tokenizer

TEXT = "The tide comes in at six, and leaves at noon."
GENERATE = "generate llama --file texts/a.txt --max-length 1024 --max-new-tokens 6"


def greedy(model, prompt, count=6):
    """Without any cache."""
    ids = tokenizer()(prompt, return_tensors="pt").input_ids.to(model.device)
    out = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, use_cache=False, eos_token_id=0
    )
    return tokenizer().decode(out[0, ids.shape[1] :], skip_special_tokens=True)


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_later_questions_read_only_themselves_and_get_the_same_answers(kind):
    model, read = tiny(kind, **{"max_position_embeddings": 128} if kind in KINDS else {}), []
    opened = lc.OpenText(model, tokenizer(), TEXT, chunk_size=20)
    model.model.register_forward_hook(lambda _, __, output: read.append(output.last_hidden_state.shape[1]))
    for number, question in enumerate(["When?", "Why is that?", "When?"]):
        read.clear()
        reply = opened.ask(question, max_new_tokens=6)
        assert sum(read) == reply["prompt_tokens"] - reply["cached_tokens"] + reply["new_tokens"] - 1
        assert (reply["cached_tokens"] >= len(TEXT)) == (number > 0)
        assert reply["answer"] == greedy(model, f"[user]{TEXT}\n\n{question}[assistant]")


@pytest.mark.parametrize(
    ("chat", "prompt"),
    [
        (True, "[user]{}\n\nA?[assistant]Six[user]B?[assistant]"),
        (False, "{}\n\nQuestion: A?\nAnswer: Six\n\nQuestion: B?\nAnswer:"),
    ],
)
def test_earlier_questions_follow_the_text_while_they_fit(chat, prompt, caplog):
    model = tiny("hybrid", max_position_embeddings=110)
    opened = lc.OpenText(model, tokenizer(), TEXT, chat=chat)
    reply = opened.ask("B?", earlier=[("Long?", "x" * 40), ("A?", " Six")], max_new_tokens=6)
    assert reply["prompt_tokens"] == len(prompt.format(TEXT)) and "question 'Long?'" in caplog.text
    assert reply["answer"] == greedy(model, prompt.format(TEXT))


def test_a_template_that_puts_the_question_first_or_rewrites_a_turn():
    model, words = tiny(max_position_embeddings=128), tokenizer()
    words.chat_template = "{{ messages | length }}{% for m in messages %}{{ m.content }}{% endfor %}"
    opened = lc.OpenText(model, words, TEXT)
    opened.ask("A?", max_new_tokens=1)
    reply = opened.ask("B?", earlier=[("A?", "Six")], max_new_tokens=6)
    assert reply["cached_tokens"] == 0 and reply["answer"] == greedy(model, f"3{TEXT}\n\nA?SixB?")


@pytest.mark.parametrize("flags", ["", "--temperature 1.5"])
def test_several_questions_from_the_command(flags, cli):
    line = f"{GENERATE} {flags} --json"
    first, second = cli(f"{line} --question Who? --question=Why=so?")["answers"]
    assert first == cli(f"{line} --question Who?")["answers"][0] and second["cached_tokens"] > 770
    (alone,) = cli(f"{line} --question Why=so?")["answers"]
    assert (second["question"], second["answer"]) == ("Why=so?", alone["answer"])
    printed = cli(f"{GENERATE} {flags} --question Who? --question Why=so?")
    assert printed == f"> Who?\n{first['answer']}\n> Why=so?\n{second['answer']}\n"


def test_chat_remembers_forgets_and_survives_a_question_that_is_too_long(cli, monkeypatch, caplog):
    monkeypatch.setattr("sys.stdin", io.StringIO(f"Who?\n\nWhy?\r\n/new\n{'x' * 999}\nWhy?\n/quit\nMore?\n"))
    first, second, fresh = cli(GENERATE.replace("generate", "chat") + " --json")["answers"]
    assert second["prompt_tokens"] == first["prompt_tokens"] + len(first["answer"].strip() + "[user]Why?[assistant]")
    (alone,) = cli(f"{GENERATE} --question Why? --json")["answers"]
    assert fresh["answer"] == alone["answer"] and fresh["cached_tokens"] > 770
    assert "but the model reads 1,024" in caplog.text


def test_a_text_that_does_not_fit_is_offered_the_baselines(cli, caplog):
    line = "generate llama --file texts/a.txt --max-length 128 --method yarn --max-new-tokens 6 --question tide?"
    assert "--strategy" in cli(line, fails=True) and "Did you mean" in cli(f"{line} --strategy compres", fails=True)
    reader = Reader.load("llama", extension={"max_length": 128})
    wanted = compress(
        reader, Question(("The tide comes in at six. " * 30).rstrip(), "tide?", "{context}\n\n{input}", 6), 128
    )
    assert cli(f"{line} --strategy compress") == wanted.text + "\n"
    assert f"left out {wanted.cut_tokens} tokens" in caplog.text
    assert "only greedily" in cli(f"{line} --strategy compress --temperature 1", fails=True)
