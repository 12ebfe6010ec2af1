import json
import math
import random
from pathlib import Path

import pytest
import torch

import hf_longctx as lc
from hf_longctx.data.corpus import texts_of
from hf_longctx.data.encode import Encoder
from hf_longctx.data.reading.sources import as_source
from hf_longctx.evaluation import Reader, measure_recall
from hf_longctx.evaluation.quiz import Size, build_quiz, shortened
from hf_longctx.evaluation.recall import cut_texts
from hf_longctx.evaluation.saved_verdict import stand_in_texts
from hf_longctx.evaluation.verdict import judge, measure_verdict
from tests.helpers import DEVICE, logits, stock, tiny, tokenizer

ENCODER = Encoder(tokenizer())


def prose(words, seed=0):
    rng = random.Random(seed)
    return " ".join("".join(rng.choices("abcdefghijklmnop", k=5)) + "." * (rng.random() < 0.2) for _ in range(words))


DOCUMENTS = [{"input_ids": ENCODER.plain(prose(3000))}]


class Copier(Reader):
    """Guesses what followed the last 24 tokens before, if that was at most `reach` tokens ago."""

    def __init__(self, reach):
        super().__init__(tiny(), tokenizer(), name="copier")
        self.reach = reach

    def guesses(self, document):
        row, found = bytes(document["input_ids"]), []
        for place in (place for place, label in enumerate(document["labels"]) if label >= 0):
            earlier = row.rfind(row[max(place - 24, 0) : place], max(place - self.reach, 0), place - 1)
            found.append((1.0, earlier >= 0 and row[earlier + 24 : earlier + 25] == row[place : place + 1]))
        return found


def test_a_row_is_exact_and_each_answer_lies_once_at_its_depth():
    size, text = Size.fitting(2048), DOCUMENTS[0]["input_ids"]
    short, long = (build_quiz(text, length, size, ENCODER, 1, 0) for length in (3000, 9000))
    assert (len(short.ids), len(long.ids)) == (3000, 9000)
    assert [long.ids[place] for place in long.text] == text[-len(long.text) :]
    answers = [[bytes(quiz.ids[p] for p in question.answer) for question in quiz.questions] for quiz in (short, long)]
    assert answers[0][:12] == answers[1][:12] and len(answers[1]) == 16
    hay = bytes(long.ids[: long.text[-1] + 1])
    for question, answer in zip(long.questions, answers[1]):
        assert hay.count(answer) == 1 and hay.index(answer) / len(hay) == pytest.approx(question.depth, abs=0.03)
        assert question.kind == "passages" or ENCODER.tokenizer.decode(list(answer)).isdigit()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("length", [512, 2048, 8999])
def test_a_shortened_row_keeps_its_questions_and_the_text_around_its_passages(length, seed):
    long = build_quiz(DOCUMENTS[0]["input_ids"], 9000, Size.fitting(length), ENCODER, 1, seed)
    short = shortened(long, length)
    assert len(short.ids) == length and len(long.text) - len(short.text) == 9000 - length
    hay = bytes(short.ids[: short.questions[0].answer.start])
    for old, new in zip(long.questions, short.questions, strict=True):
        assert bytes(short.ids[p] for p in new.answer) == (answer := bytes(long.ids[p] for p in old.answer))
        assert answer in hay
    for passage in long.passages:
        assert bytes(long.ids[max(passage.start - 8, 0) : passage.stop]) in hay


def test_no_document_ends_inside_a_row():
    documents = [{"input_ids": ids} for ids in ENCODER.texts([prose(40, seed) for seed in range(20)])]
    (text,) = cut_texts(documents, 3000, 1)
    quiz = build_quiz(text, 3000, Size.fitting(2048), ENCODER, 0, 0)
    found, given = (tokenizer().decode(ids) for ids in ([quiz.ids[p] for p in quiz.text], text[-len(quiz.text) :]))
    assert given.count("<end>") > 5 and found == given.replace("<end>", "\n")
    assert tokenizer().eos_token_id not in quiz.ids


def test_both_sides_of_a_verdict_are_asked_the_same_passages():
    class Speller(Copier):
        """Its score depends on the passage's letters alone, and not on where it lay."""

        def guesses(self, document):
            return [(1.0, label % 2 == 0) for label in document["labels"] if label >= 0]

    report = measure_verdict(lambda: Speller(0), lambda: Speller(0), DOCUMENTS, (3000, 9000), samples=2)
    before, after = ([r for r in report[side]["results"] if r["kind"] == "passages"] for side in ("original", "final"))
    assert before == after and len({result["score"] for result in before}) > 3
    assert report["original"]["passages"] == report["final"]["passages"]


def test_scores_by_depth_show_how_far_a_reader_reaches():
    (row,) = measure_recall(Copier(4000), DOCUMENTS, lengths=[9000], samples=2)["lengths"]
    assert [row["facts"]["depths"][quarter]["score"] for quarter in (0, 1, 3)] == [0, 0, 100]
    assert [part["samples"] for part in row["facts"]["depths"]] == [6] * 4 and row["passages"]["samples"] == 8
    assert row["facts"]["interval"][0] < row["facts"]["score"] < row["facts"]["interval"][1]
    assert row["passages"]["depths"][0]["score"] < 5 < 55 < row["passages"]["depths"][3]["score"]


@pytest.mark.parametrize("convert", [False, True])
def test_the_scores_are_those_of_stock_logits(convert):
    model = stock("llama")
    reader = Reader(lc.from_checkpoint(model) if convert else model, tokenizer())
    (row,) = measure_recall(reader, DOCUMENTS, lengths=[900], samples=1, seed=3)["lengths"]
    quiz = build_quiz(DOCUMENTS[0]["input_ids"][:900], 900, Size.fitting(900), ENCODER, 0, 3)
    ids = torch.tensor(quiz.ids, device=DEVICE)
    found = logits(model, ids[None])[0].log_softmax(1).roll(1, 0)
    losses, right = -found.gather(1, ids[:, None])[:, 0], found.argmax(1) == ids
    for (kind, _, answer), result in zip(quiz.questions, row["results"], strict=True):
        share = right[list(answer)].float().mean().item()
        assert result["score"] == pytest.approx(100 * (share == 1 if kind == "facts" else share))
        assert result["loss"] == pytest.approx(losses[list(answer)].sum().item(), rel=1e-4)
    assert row["last_perplexity"] == pytest.approx(math.exp(losses[quiz.text[-225:]].mean()), rel=1e-4)


def test_too_little_text_or_room(caplog):
    with pytest.raises(lc.InputError, match="Give more text"):
        measure_recall(Copier(1), DOCUMENTS, lengths=[100_000])
    with pytest.raises(lc.InputError, match="too short"):
        measure_recall(Copier(1), DOCUMENTS, lengths=[64])
    assert cut_texts([{"input_ids": [1, 2, 3]}, {"input_ids": [4, 5]}], 4, 2) == [[1, 2, 3, 4], [2, 3, 4, 5]]
    assert "overlap" in caplog.text


@pytest.mark.parametrize(("reach", "worked"), [(9000, True), (3000, False)])
def test_the_verdict_follows_recall(reach, worked):
    report = measure_verdict(lambda: Copier(3000), lambda: Copier(reach), DOCUMENTS, (3000, 9000), samples=2)
    assert report["worked"] is worked and (report["original"]["length"], report["final"]["length"]) == (3000, 9000)
    assert ("try recall training" in report["sentence"]) is not worked


@pytest.mark.parametrize(
    ("before", "after", "worked", "words"),
    [
        ((60, 80, 20, 20), (60, 76, 20.4, 19), True, "worked: at 8,192 tokens the model recalls 60% of facts and 76%"),
        ((60, 80, 20, 20), (60, 40, 20, 20), False, "recalls 40% of passages, against the original's 80% at 2,048"),
        ((60, 80, 20, 20), (60, 80, 22, 20), False, "on short text is 10% higher; try more steps"),
        ((60, 80, 20, 20), (60, 80, 20, 30), False, "at the end of 8,192 tokens is 50% higher"),
        ((0, 3, 20, 20), (0, 1, 20, 20), None, "recalls too little"),
    ],
)
def test_the_sentence(before, after, worked, words):
    def row(length, facts, passages, short, last):
        scores = {"facts": {"score": facts}, "passages": {"score": passages}}
        return scores | {"length": length, "short_perplexity": short, "last_perplexity": last}

    found, sentence = judge(row(2048, *before), row(8192, *after), trained_to_recall=True)
    assert found is worked and words in sentence


@pytest.fixture
def book(cli):
    """And a model that is long enough for a row of the measure."""
    stock("llama", eos_token_id=0, bos_token_id=None, max_position_embeddings=512).save_pretrained("llama")
    Path("book.txt").write_text(prose(4000).replace(". ", ".\n"))


def test_the_command_and_files_as_windows_saves_them(cli, book):
    Path("windows.txt").write_bytes(b"\xef\xbb\xbf" + Path("book.txt").read_bytes().replace(b"\n", b"\r\n"))
    clean, windows = (cli(f"eval recall llama --data {n}.txt --lengths 640,1k --json") for n in ("book", "windows"))
    assert clean["lengths"] == windows["lengths"] and [row["length"] for row in clean["lengths"]] == [640, 1024]
    assert "75%–100% deep" in cli(f"eval compare {clean['output_dir']}")


def test_extend_gives_a_verdict_on_request(cli, book):
    assert "verdict" not in cli("extend llama plain --max-length 1024 --json")
    verdict = cli("extend llama out --max-length 1024 --stock --verdict --data book.txt --samples 1 --json")["verdict"]
    assert (verdict["original"]["length"], verdict["final"]["length"]) == (512, 1024)
    assert verdict["sentence"] in Path("out/README.md").read_text().replace("\\", "").replace("&#x27;", "'")


def test_the_verdicts_of_several_models_are_compared_on_one_card(cli, book):
    judged = "--verdict --data book.txt --samples 1 --json"
    grouped = cli(f"extend llama grouped --max-length 1024 --method self_extend {judged}")["verdict"]
    training = "--max_length 1024 --row_length 32 --max_steps 1 --data texts --eval_data book.txt --eval_documents 1"
    tuned = cli(f"train --model llama {training} --output_dir tuned --json")["verdict"]
    assert cli("eval compare grouped tuned --card tuned --json") == {"verdict": [grouped, tuned]}
    card = Path("tuned/README.md").read_text().replace("\\", "").replace("&#x27;", "'")
    assert "| original at 512 | grouped at 1,024 | tuned at 1,024 |" in card
    assert f"- grouped: {grouped['sentence']}" in card and f"\n{tuned['sentence']}\n" in card

    Path("other.txt").write_text(Path("book.txt").read_text()[1000:])
    cli(f"extend llama other --max-length 1024 {judged.replace('book', 'other')}")
    cli("eval compare tuned other --card other")
    assert "| original of other at 512 | other at 1,024 |" in Path("other/README.md").read_text()

    cli("extend llama plain --max-length 1024")
    assert "plain has no verdict" in cli("eval compare plain tuned", fails=True)


@pytest.mark.parametrize("files", [1, 40])
def test_fine_tuning_is_judged_on_the_rows_that_extend_reads(files, cli, book):
    lines = Path("book.txt").read_text().splitlines()
    Path("held").mkdir()
    for number in range(files):
        Path(f"held/{number:02}.txt").write_text("\n".join(lines[number::files]))
    extended = cli("extend llama extended --max-length 640 --verdict --data held --samples 2 --json")["verdict"]
    training = "--max_length 640 --row_length 32 --max_steps 1 --data texts --eval_data held --eval_documents 2"
    tuned = cli(f"train --model llama {training} --output_dir tuned --json")["verdict"]
    assert tuned["data"] == ["held"] and tuned["original"] == extended["original"]


@pytest.mark.slow
def test_after_stages_the_original_is_the_user_s_model(cli, book):
    stages = "[{objective: pretrain, max_length: 768, learning_rate: 1e-2}, {objective: recall, max_length: 1024}]"
    Path("r.yaml").write_text(f"model: llama\ndata: texts\neval_data: book.txt\neval_documents: 1\nstages: {stages}")
    command = "train r.yaml --max_steps 2 --output_dir out --resume"
    report = cli(f"{command} --json")
    untouched = cli("eval recall llama --data book.txt --lengths 512,1024 --samples 1 --json")["lengths"][0]
    original = report["verdict"]["original"]
    assert original["last_perplexity"] == untouched["last_perplexity"]
    assert original["results"][:3] == untouched["results"][:3]  # the facts
    assert report["verdict"]["final"]["length"] == 1024 and "verdict" not in report["earlier_stages"][0]

    saved = Path("out/model.safetensors").stat().st_mtime_ns  # a run that was stopped during the verdict
    Path("out/report.json").write_text(json.dumps({name: v for name, v in report.items() if name != "verdict"}))
    assert report["verdict"]["sentence"] in cli(command) and Path("out/model.safetensors").stat().st_mtime_ns == saved
    cli("export out plain")
    assert "### Verdict" in Path("plain/README.md").read_text()


def test_the_stand_in_text_is_in_no_built_in_corpus():
    def stretches(texts):
        lines = [line.strip() for text in texts for line in text.splitlines() if len(line.strip()) > 20]
        return set(zip(lines, lines[1:], lines[2:], lines[3:]))

    built_in = stretches(
        text for name in ("python", "reference") for text in texts_of(as_source(f"builtin:{name}").open())
    )
    stand_in = stretches(stand_in_texts())
    assert len(stand_in) > 10_000 and len(stand_in & built_in) < len(stand_in) / 200  # a few licences and idioms


@pytest.mark.parametrize(
    ("stages", "wanted"),
    [
        ("[{data: texts}]", "standard packages"),
        ("[{data: book.txt}, {data: texts, eval_data: book.txt}]", "held-out parts"),
        ("[{data: book.txt, eval_documents: 0}, {data: texts, eval_data: book.txt}]", "standard packages"),
        ("[{data: book.txt, max_length: 600}, {data: book.txt}]", "standard packages"),
    ],
    ids=["too little", "an earlier stage's", "trained on", "trained on in part"],
)
def test_the_verdict_reads_no_text_that_a_stage_trained_on(stages, wanted, cli, book):
    shared = "model: llama\nmax_length: 640\nrow_length: 32\nmax_steps: 1\neval_documents: 1\nsave_strategy: 'no'"
    Path("r.yaml").write_text(f"{shared}\nstages: {stages}")
    (name,) = cli("train r.yaml --output_dir out --json")["verdict"]["data"]
    assert wanted in name and wanted in Path("out/README.md").read_text().replace("\\", "")


def test_the_notice_on_an_untrained_extension_comes_once(caplog):
    for _ in range(2):
        lc.extend_context(tiny(), 128)
    assert caplog.text.count("may lose much of its recall") == 1
