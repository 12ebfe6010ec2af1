"""An answer is what the model says after its reasoning and before a question of its own, and only if it is whole."""

import json
from pathlib import Path

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import hf_longctx as lc
from hf_longctx.cli import generate, main
from hf_longctx.inference.replies import answer_text, before_next_question
from tests.helpers import stock, tiny, tokenizer

THINKS = ["<think>", "Let me read the timetable once more, from its first line.", "</think>", "\n\nAt six."]
RUNS_ON = [" At six, as the timetable says.", "\n\nQuestion", ": Why?", "\nAnswer: The moon."]


@torch.no_grad()
def save_scripted(pieces, special=()):
    """Saves a model in `scripted` that answers any prompt with `pieces`, one token each, and then ends."""
    words = tokenizer()
    words.add_tokens(list(special), special_tokens=True)
    words.add_tokens([piece for piece in pieces if piece not in special])
    ids, size = words.convert_tokens_to_ids(pieces), 104
    sizes = {"vocab_size": size, "hidden_size": size, "intermediate_size": 1, "num_hidden_layers": 1}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=2, eos_token_id=0, bos_token_id=None))
    for parameter in model.model.layers.parameters():
        parameter.zero_()
    following = torch.full((size,), ids[0])
    following[ids] = torch.tensor([*ids[1:], 0])
    model.model.embed_tokens.weight.copy_(torch.eye(size))
    model.lm_head.weight.copy_(torch.eye(size)[following].T)
    model.save_pretrained("scripted")
    words.save_pretrained("scripted")


@pytest.mark.parametrize("special", [(), ("<think>", "</think>")])
def test_reasoning_is_not_the_answer(special, cli):
    save_scripted(THINKS, special)
    assert cli("generate scripted --question When?") == "At six.\n"
    (reply,) = cli("generate scripted --question When? --json")["answers"]
    assert (reply["answer"], reply["cut_off"]) == ("At six.", False)


def test_a_reply_that_is_cut_off_says_so_and_one_without_an_answer_fails(cli, caplog, capsys):
    save_scripted([*THINKS, " Or later."])
    (reply,) = cli("generate scripted --question When? --max-new-tokens 4 --json")["answers"]
    assert reply["cut_off"] and "Raise --max-new-tokens" in caplog.text
    with pytest.raises(SystemExit, match="1"):
        main(["generate", "scripted", "--question", "When?", "--max-new-tokens", "2", "--json"])
    out, err = capsys.readouterr()
    assert json.loads(out)["answers"][0]["answer"] == "" and "Raise --max-new-tokens" in err.splitlines()[-1]


def test_a_chat_model_may_use_the_room_that_is_left():
    model = tiny(max_position_embeddings=200)
    reply = lc.OpenText(model, tokenizer(), "The tide.").ask("When?", suppress_tokens=[0])
    assert reply["cut_off"] and reply["prompt_tokens"] + reply["new_tokens"] == 200


@pytest.mark.parametrize(
    ("prompt", "written", "answer"),
    [
        ("<think>\n", "Hm.</think>\n\nSix", "Six"),
        ("<think>\n", "Hm, it may be", ""),
        ("<think>\n\n</think>\n\n", "Six", "Six"),
        ("", "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Six", "Six"),
        ("", "<|channel|>analysis<|message|>Hm.", ""),
        ("", "<|channel>thought\nHm.<channel|>Six", "Six"),
        ("", "[THINK]Hm.[/THINK]Six", "Six"),
        ("", " The tag <think> opens it.", " The tag <think> opens it."),
    ],
)
def test_the_marks_of_reasoning(prompt, written, answer):
    words = tokenizer()
    assert answer_text(words, words(f"When?{prompt}").input_ids, [*words(written).input_ids, 0]) == answer


def test_a_base_model_stops_before_a_question_of_its_own(cli):
    save_scripted(RUNS_ON)
    line = "generate scripted --no-chat --file texts/a.txt"
    assert cli(f"{line} --question When?") == RUNS_ON[0] + "\n"
    (reply,) = cli(f"{line} --question When? --json")["answers"]
    assert (reply["answer"], reply["new_tokens"], reply["cut_off"]) == (RUNS_ON[0], 3, False)
    assert cli(line) == "".join(RUNS_ON) + "\n"  # a text that is continued may hold questions
    for more in ("\nQ: Why?", "\n\nQuestion 2: Why?", " Question: Why?"):
        assert before_next_question(f"Six.\nAnswer: six{more}") == "Six.\nAnswer: six"


def test_the_defaults_are_float32_on_a_cpu_and_the_best_untrained_method(cli, monkeypatch):
    stock("llama").bfloat16().save_pretrained("llama")
    models = []

    def watched(model, *args, **kwargs):
        models.append(model)
        return lc.OpenText(model, *args, **kwargs)

    monkeypatch.setattr(generate, "OpenText", watched)
    for flags in ("", "--dtype bfloat16 --param factor=4"):
        cli(f"generate llama --question Who? --max-new-tokens 1 --max-length 128 --device cpu {flags}")
    found = [(model.dtype, model.config.extension["method"]) for model in models]
    assert found == [(torch.float32, "self_extend"), (torch.bfloat16, "yarn")]


def test_a_text_that_is_far_too_long_is_refused_after_a_part_of_it(cli, monkeypatch):
    Path("huge.txt").write_text("The tide comes in at six. " * 400_000)
    kind, read = type(tokenizer()), []
    tokenise = kind.__call__

    def counted(self, text, **options):
        read.append(len(text) if isinstance(text, str) else sum(map(len, text)))
        return tokenise(self, text, **options)

    monkeypatch.setattr(kind, "__call__", counted)
    assert "more than 262,144 tokens" in cli("generate llama --file huge.txt --question Who?", fails=True)
    assert 0 < sum(read) < 1_000_000


def test_a_faulty_file_in_a_folder_is_named_and_can_be_left_out(cli):
    line = "generate llama --file texts --question Who? --max-length 2k --max-new-tokens 1 --json"
    wanted = cli(line)
    Path("texts/~$draft.docx").write_bytes(b"\x06Editor" + bytes(100))
    assert cli(line) == wanted
    Path("texts/scan.pdf").write_bytes(b"%PDF-1.4 no text")
    assert "scan.pdf" in cli(line, fails=True)
    assert cli(f"{line} --skip-bad-rows") == wanted
