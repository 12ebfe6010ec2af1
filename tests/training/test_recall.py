import itertools
import random
import re
import shutil
from pathlib import Path

import pytest
import torch

import hf_longctx as lc
from hf_longctx.data.encode import Encoder
from hf_longctx.evaluation.quiz.question import Material
from hf_longctx.evaluation.tasks import KINDS, words
from hf_longctx.models.extension import as_trained, extension_fields
from hf_longctx.training.recall import facts, questions
from hf_longctx.training.recall.extension import recall_extensions
from hf_longctx.training.recall.gains import HeadGains
from hf_longctx.training.recall.loss import WEIGHTS, RecallLoss
from hf_longctx.training.recall.practice import Practice, Row
from hf_longctx.training.recall.reading import read_spread, stored_keys
from hf_longctx.training.recall.text import Texts, own_texts
from tests.flash import Calls
from tests.helpers import DEVICE, close, logits, stock, tiny, tiny_config, tokenizer, tokens, torchrun

TRAINED = 256
PROSE = "In 1871 the engineer Ada Whitlock finished a lighthouse on Skerry Point, where it guided the herring fleet. "
DOCUMENTS = [{"input_ids": tokenizer()(PROSE * 30, add_special_tokens=False).input_ids}, {"input_ids": [40] * 40}]
# Biases, windows in some layers, q and k norms, partial rotation beside Mamba, a gated output with offset norms,
# attention inside a parallel mixer, and a convolution before attention.
FAMILIES = ["llama", "qwen2", "qwen3", "bamba", "qwen3_5_text", "falcon_h1", "hybrid"]


def original(family, **fields):
    if family == "hybrid":
        return tiny("hybrid", max_position_embeddings=TRAINED)
    return lc.from_checkpoint(stock(family, max_position_embeddings=TRAINED, **fields))


def practice(lengths, chat=False, seed=0):
    vocabulary = tokenizer()
    vocabulary.chat_template = vocabulary.chat_template if chat else None
    return Practice(Texts([DOCUMENTS]), [DOCUMENTS[0]["input_ids"][:200]], Encoder(vocabulary), lengths, 12, seed)


def with_random_gains(model):
    torch.manual_seed(1)
    edit = HeadGains(torch.rand(model.config.head_dim) + 0.5)
    for parameter in edit.attach(model.requires_grad_(False)).parameters():
        if parameter.requires_grad:
            parameter.data += 0.3 * torch.randn_like(parameter)
    return edit


def as_stock(model, family):
    return model if family == "hybrid" else lc.to_stock(model)


@pytest.mark.parametrize("lengths", [(32, 40), (256, 1024), (2048, 8192), (2048, 10**9)])
@pytest.mark.parametrize("chat", [False, True])
def test_a_row_fits_the_teacher_and_spans_up_to_the_new_length(lengths, chat):
    rows = [practice(lengths, chat)[number] for number in range(12)]
    for row in rows:
        assert len(row.ids) == len(row.positions) <= lengths[0] and row.positions[-1] < lengths[1]
        assert row.positions[0] == 0 and all(a < b for a, b in itertools.pairwise(row.positions))
        assert all(0 <= place < len(row.ids) for place in [*row.held, *(place + 1 for place in row.answering)])
    if lengths[0] > 32:
        assert max(row.positions[-1] for row in rows) > lengths[1] / 2 and not all(row.has_gaps for row in rows)
    assert rows[4] == practice(lengths, chat)[4] != practice(lengths, chat, seed=1)[4]


def test_each_answer_stands_in_a_source():
    rows, decode = practice((2048, 8192)), tokenizer().decode
    for row in (rows[0], rows[2], rows[4]):
        runs = itertools.groupby(enumerate(row.answering), lambda pair: pair[1] - pair[0])
        answers = [decode([row.ids[place + 1] for _, place in run]) for _, run in runs]
        sources = re.sub(r"[.,]", "", decode(row.ids[: row.answering[0]]))
        assert len(answers) > 2 and all(answer in sources for answer in answers)


def test_a_chat_model_practises_in_its_template_too():
    rows = practice((2048, 8192), chat=True)
    head, _ = rows.encoder.frame("", "", chat=True)
    assert {rows[number].ids[: len(head)] == head for number in range(0, 24, 2)} == {True, False}


@pytest.mark.parametrize(
    "text",
    [
        PROSE,
        "Năm 1871, kỹ sư Nguyễn Văn An xây xong một ngọn hải đăng.",
        "技師は明治四年に岬の上で大きな灯台を完成させた。",
    ],
)
def test_questions_are_made_of_the_text_in_any_script(text):
    rng, bare = random.Random(0), re.sub(r"\W", "", text)
    for question, answer in (questions.gap_question(text, rng) for _ in range(20)):
        assert answer.replace(" ", "") in bare and any(word in bare for word in question[:-1].split())
    assert questions.gap_question("Too short.", rng) is None
    assert "Ada" in questions.mined_wording("if {x} { a}b {0} then {{ }} return y", rng).format(key="Ada")


def test_the_model_s_own_texts_follow_the_seed_and_go_on_without_special_tokens():
    model, encoder, texts = original("llama"), Encoder(tokenizer()), Texts([DOCUMENTS])
    written = own_texts(model, encoder, texts, 64, 8, seed=1)
    assert written == own_texts(model, encoder, texts, 64, 8, seed=1) != own_texts(model, encoder, texts, 64, 8, seed=2)
    assert len(written) == 4 and not {t for text in written for t in text[-16:]} & set(tokenizer().all_special_ids)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_folded_weights_compute_what_was_trained(family):
    model, ids = lc.extend_context(original(family), 1024), tokens(1, 300)
    edit = with_random_gains(model)
    trained = model.lm_head(read_spread(model, Row(ids[0].tolist(), list(range(300))), {}))
    edit.merge(model)
    close(trained, logits(as_stock(model, family), ids)[0], 1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_teacher_is_the_original(family, monkeypatch):
    monkeypatch.setattr("hf_longctx.training.recall.loss.cpu_has_bfloat16", lambda: False)
    model, ids = lc.extend_context(original(family), 1024), tokens(1, 60)
    loss = RecallLoss(with_random_gains(model), extension_fields(as_trained(model)), {})
    taught = loss.taught(model, Row(ids[0].tolist(), [*range(30), *range(900, 930)], held=list(range(60))))
    close(model.lm_head(taught), logits(as_stock(original(family), family), ids)[0], 1e-4)
    assert model.config.context_length == 1024


@pytest.mark.parametrize(("gap", "tolerance"), [(200, 1e-4), (4096, 0.02)])
def test_stored_keys_stand_for_the_text_in_the_gaps(gap, tolerance):
    """In a first layer a key depends on its token alone, so the stock model can read the whole row for comparison."""
    model, ids = lc.extend_context(original("llama", num_hidden_layers=1), 8192), tokens(40).tolist()
    row = Row(ids, [*range(20), *range(20 + gap, 40 + gap)])
    found = model.lm_head(read_spread(model, row, stored_keys(model, [[50] * 30])))
    whole = torch.tensor([ids[:20] + [50] * gap + ids[20:]], device=DEVICE)
    close(found, logits(lc.to_stock(model), whole)[0, row.positions], tolerance)


def test_a_step_costs_the_same_at_any_length():
    largest = []
    for length in (4096, 4_000_000):
        model = lc.extend_context(original("llama"), length)
        stored = stored_keys(model, [tokens(50).tolist()])
        loss = RecallLoss(with_random_gains(model), extension_fields(as_trained(model)), stored)
        with Calls() as calls:
            loss(model, [practice((TRAINED, length))[0]])["loss"].backward()
        largest.append(calls.largest)
    assert largest[0] == largest[1]


@pytest.mark.parametrize("family", [*(pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES[:-1]), "hybrid"])
def test_training_changes_only_attention(family):
    model = original(family)
    before = {name: p.clone() for name, p in model.state_dict().items()}
    log = lc.train_recall(model, tokenizer(), DOCUMENTS, 1024, method="yarn", steps=10)
    changed = {name.split(".")[-2] for name, p in model.state_dict().items() if not torch.equal(p, before[name])}
    assert "o_proj" in changed and changed <= {"q_proj", "q_norm", "conv1d", "o_proj"}
    assert all(p.requires_grad and p.grad is None for p in model.parameters()) and not model.training
    assert log[0].keys() >= {"step", "loss", *WEIGHTS}


def test_training_brings_unseen_short_text_nearer_to_the_teacher():
    ids = tokens(8, TRAINED, seed=5)
    wanted = logits(original("llama"), ids).log_softmax(2)

    def divergence_after(**run):
        model = original("llama")
        lc.train_recall(model, tokenizer(), [{"input_ids": tokens(3000).tolist()}], 1024, method="linear", **run)
        return (wanted.exp() * (wanted - logits(model, ids).log_softmax(2))).sum(2).mean()

    assert divergence_after(steps=30, learning_rate=0.03) < 0.8 * divergence_after(steps=1, learning_rate=1e-9)


def test_half_precision_weights_and_an_untrained_extension():
    model = lc.extend_context(original("qwen3").bfloat16(), 1024, "self_extend")
    lc.train_recall(model, tokenizer(), DOCUMENTS, steps=3)
    exported = lc.to_stock(model)
    assert exported.dtype == torch.bfloat16 and exported.config.max_position_embeddings == 1024
    assert exported.config.rope_parameters["rope_type"] == "yarn" and logits(exported, tokens(1, 600)).isfinite().all()


def test_it_takes_the_rope_with_the_least_loss_and_a_second_run_goes_further(caplog):
    model = original("llama")
    with caplog.at_level("INFO", "hf_longctx"):
        lc.train_recall(model, tokenizer(), DOCUMENTS, 1024, steps=2)
    tried = re.findall(r"Loss (\S+) with .*low_freq_factor (\S+), high_freq_factor (\S+)", caplog.text)
    first = dict(model.config.rope)
    losses = {(float(low), float(high)): float(loss) for loss, low, high in tried}
    assert len(losses) > 1 and losses[first["low_freq_factor"], first["high_freq_factor"]] == min(losses.values())
    assert recall_extensions(model.config, 1024, None, None) == []
    lc.train_recall(model, tokenizer(), DOCUMENTS, 2048, steps=1)
    assert model.config.rope == first | {"factor": 2 * first["factor"]} and len(model.config.history["runs"]) == 2


@pytest.mark.parametrize(("family", "method"), [("llama", "llama3"), ("qwen3", "yarn"), ("lfm2", "abf")])
def test_the_method_is_one_that_the_family_s_servers_apply(family, method):
    assert {own["method"] for own in recall_extensions(original(family).config, 1024, None, None)} == {method}


def test_a_run_that_fails_leaves_the_model_as_it_was():
    model, ids = original("llama"), tokens(1, 50)
    with pytest.raises(lc.InputError, match="training stopped"):
        lc.train_recall(model, tokenizer(), DOCUMENTS, 1024, method="yarn", steps=6, learning_rate=1e5)
    assert model.config.extension is None and torch.equal(logits(model, ids), logits(original("llama"), ids))


def test_a_stopped_stage_resumes_to_the_same_weights(cli, caplog):
    line = "train --model llama --objective recall --max_length 128 --data texts --eval_documents 0 --use_cpu"
    line += " --max_steps 4 --save_steps 2 --output_dir out --json"
    cli(line)
    unbroken = Path("out/model.safetensors").read_bytes()
    shutil.rmtree("out/checkpoint-4")
    for name in ("report.json", "model.safetensors"):
        Path("out", name).unlink()
    cli(f"{line} --resume")
    assert "Resuming from out/checkpoint-2" in caplog.text and Path("out/model.safetensors").read_bytes() == unbroken


def test_a_recipe_s_evaluation_is_left_to_its_other_stages(cli):
    line = "train --model llama --objective recall --max_length 128 --data texts --eval_documents 0 --use_cpu --json"
    report = cli(
        f"{line} --max_steps 1 --output_dir out --eval_strategy steps --train_sampling_strategy group_by_length"
    )
    assert report["log"][-1]["step"] == 1


@pytest.mark.slow
def test_sharded_ranks_end_where_plain_ones_do(cli, tmp_path):
    line = "train --model llama --objective recall --max_length 128 --data texts --eval_documents 0 --use_cpu"
    lines = [f"{line} --max_steps 3 --output_dir {name}" for name in ("ddp", "fsdp --fsdp")]
    done = torchrun(Path(__file__).parent / "recipes" / "toy.py", *lines, cwd=tmp_path)
    assert done.returncode == 0, done.stderr[-6000:]
    ids = tokens(1, 100)
    close(logits(lc.from_checkpoint("fsdp"), ids), logits(lc.from_checkpoint("ddp"), ids), 1e-4)


@pytest.mark.parametrize(
    ("config", "arguments", "message"),
    [
        (tiny_config("mamba1"), (64, None, None), "needs a model with RoPE"),
        (tiny_config(sliding_window=8), (64, None, None), "no sliding window"),
        (tiny_config(), (None, None, None), "above the model's 32"),
        (tiny_config(), (64, "dynamic", None), "one of llama3, yarn"),
        (tiny_config(), (64, None, {"factor": 2}), "needs a method"),
    ],
)
def test_what_it_cannot_train_is_refused(config, arguments, message):
    with pytest.raises(lc.InputError, match=message):
        recall_extensions(config, *arguments)


def test_training_and_the_measure_share_no_wording_or_names():
    def phrases(texts):
        found = [re.findall(r"[a-z]+", text.lower()) for text in texts]
        return {triple for own in found for triple in zip(own, own[1:], own[2:])}

    vocabulary = tokenizer()
    vocabulary.add_tokens([f" {word}" for word in (*words.NAMES, *words.NOUNS, "Tasmania", "thunder")])
    encoder, rng = Encoder(vocabulary), random.Random(0)
    maker = facts.FactMaker(encoder, rng)
    assert (maker.names, maker.nouns) == (["Tasmania"], ["thunder"])

    practised = [vocabulary.decode(fact.ids) for _ in range(100) for pair in maker.group(1) for fact in pair]
    problems = [make(Material(rng, 4, iter(words.NAMES), [40] * 200, encoder)) for make in [*KINDS.values()] * 10]
    measured = [text for own in problems for text in (*own.sources, *(q.text for q in own.questions))]
    assert not phrases(practised) & phrases(measured)
    assert not re.search("Question|Answer", " ".join([*practised, *itertools.chain(*questions.FRAMES)]))
