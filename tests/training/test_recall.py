import itertools
import random
import re
from pathlib import Path

import pytest
import torch
import transformers

import hf_longctx as lc
from benchmarks.small_families import small_config, small_model
from hf_longctx.data.encode import Encoder
from hf_longctx.evaluation.quiz.question import Material
from hf_longctx.evaluation.tasks import KINDS, words
from hf_longctx.models.decoder import Decoder
from hf_longctx.models.extension import as_trained, extension_fields, is_trained
from hf_longctx.models.stock.config import adopt_config
from hf_longctx.training.recall import facts, questions
from hf_longctx.training.recall.extension import recall_extensions
from hf_longctx.training.recall.gains import HeadGains
from hf_longctx.training.recall.loss import WEIGHTS, RecallLoss
from hf_longctx.training.recall.practice import Practice, Row
from hf_longctx.training.recall.reading import NOTHING_STORED, read_spread, stored_keys
from hf_longctx.training.recall.text import Texts, own_texts
from tests.flash import Calls
from tests.helpers import DEVICE, close, logits, stock, stop_before, tiny, tiny_config, tokenizer, tokens, torchrun

TRAINED = 256
PROSE = "In 1871 the engineer Ada Whitlock finished a lighthouse on Skerry Point, where it guided the herring fleet. "
DOCUMENTS = [{"input_ids": tokenizer()(PROSE * 30, add_special_tokens=False).input_ids}, {"input_ids": [40] * 40}]
# Biases, windows in some layers, q and k norms, partial rotation beside Mamba, a gated output with offset norms,
# attention inside a parallel mixer, and a convolution before attention.
OF_OUR_BACKBONE = ["llama", "qwen2", "qwen3", "bamba", "qwen3_5_text", "falcon_h1", "hybrid"]
# A fused projection, capped scores, offset norms and two RoPEs, a norm over all heads, learnt sinks, latent attention.
STOCK_CLASSES = ["gpt_neox", "gemma2", "gemma3_text", "olmo2", "gpt_oss", "deepseek_v3"]
STOCK_CLASSES += ["falcon"]  # which hands no further arguments to its decoder
FAMILIES = OF_OUR_BACKBONE + STOCK_CLASSES


def original(family, **fields):
    if family == "hybrid":
        return tiny("hybrid", max_position_embeddings=TRAINED)
    if family == "falcon" and transformers.__version__.startswith("5.17"):
        pytest.skip("Falcon does not take its attention from the registry in this version.")
    if family in STOCK_CLASSES:
        return lc.from_checkpoint(small_model(family, max_position_embeddings=TRAINED, **fields).to(DEVICE))
    return lc.from_checkpoint(stock(family, max_position_embeddings=TRAINED, **fields))


def practice(lengths, chat=False, seed=0):
    vocabulary = tokenizer()
    vocabulary.chat_template = vocabulary.chat_template if chat else None
    return Practice(Texts([DOCUMENTS]), [DOCUMENTS[0]["input_ids"][:200]], Encoder(vocabulary), lengths, 12, seed)


def with_random_gains(model):
    torch.manual_seed(1)
    edit = HeadGains()
    for parameter in edit.attach(model.requires_grad_(False)).parameters():
        if parameter.requires_grad:
            parameter.data += 0.3 * torch.randn_like(parameter)
    return edit


def as_stock(model, family):
    if family == "hybrid":
        return model
    plain = lc.to_stock(model)
    plain.set_attn_implementation("eager")  # sdpa leaves out a cap on the scores
    return plain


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
    for _ in range(20):
        ((question, answer),) = questions.gap_questions(questions.gaps_in(text), 3, rng)  # one to a sentence
        assert answer.replace(" ", "") in bare and any(word in bare for word in question[:-1].split())
    assert not questions.gaps_in("Too short.")
    assert "Ada" in questions.mined_wording("if {x} { a}b {0} then {{ }} return y", rng).format(key="Ada")


def test_the_model_s_own_texts_follow_the_seed_and_go_on_without_special_tokens():
    model, encoder, texts = original("llama"), Encoder(tokenizer()), Texts([DOCUMENTS])
    written = own_texts(model, encoder, texts, 16, 4, seed=1)
    assert written == own_texts(model, encoder, texts, 16, 4, seed=1) != own_texts(model, encoder, texts, 16, 4, seed=2)
    assert len(written) == 4 and not {t for text in written for t in text[-16:]} & set(tokenizer().all_special_ids)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_folded_weights_compute_what_was_trained(family):
    model, ids = lc.extend_context(original(family), 1024), tokens(1, 300)
    edit = with_random_gains(model)
    trained = Decoder(model).logits(read_spread(model, Row(ids[0].tolist(), list(range(300))), NOTHING_STORED))
    edit.merge(model)
    close(trained, logits(as_stock(model, family), ids)[0], 1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_teacher_is_the_original(family):
    model, ids = lc.extend_context(original(family), 1024), tokens(1, 60)
    loss = RecallLoss(with_random_gains(model), extension_fields(as_trained(model)))
    taught = loss.taught(model, Row(ids[0].tolist(), [*range(30), *range(900, 930)], held=list(range(60))))
    close(Decoder(model).logits(taught), logits(as_stock(original(family), family), ids)[0], 1e-4)
    assert model.config.context_length == 1024


@pytest.mark.parametrize("family", FAMILIES)
def test_the_gains_leave_keys_and_values_alone(family):
    """Otherwise the row's own keys could learn to outshine the stored ones."""
    model, row = original(family), Row(tokens(20).tolist(), list(range(20)), held=list(range(20)))
    before = next(iter(stored_keys(model, [row]).layers.values()))
    with_random_gains(model)
    assert all(map(torch.equal, next(iter(stored_keys(model, [row]).layers.values())), before))


@pytest.mark.parametrize(
    ("family", "gap", "tolerance"), [("llama", 200, 1e-4), ("gpt_neox", 200, 1e-4), ("llama", 4096, 0.02)]
)
def test_stored_keys_stand_for_the_text_in_the_gaps(family, gap, tolerance):
    """In a first layer a key depends on its token alone, so the stock model can read the whole row for comparison."""
    model, ids = lc.extend_context(original(family, num_hidden_layers=1), 8192), tokens(40).tolist()
    row = Row(ids, [*range(20), *range(20 + gap, 40 + gap)])
    places = list(range(gap + 40))
    found = Decoder(model).logits(
        read_spread(model, row, stored_keys(model, [Row([50] * len(places), places, places)]))
    )
    whole = torch.tensor([ids[:20] + [50] * gap + ids[20:]], device=DEVICE)
    close(found, logits(lc.to_stock(model), whole)[0, row.positions], tolerance)


def test_a_step_costs_the_same_at_any_length():
    largest = []
    for length in (4096, 4_000_000):
        model = lc.extend_context(original("llama"), length)
        stored = stored_keys(model, practice((TRAINED, length)).rows_to_store(8))
        loss = RecallLoss(with_random_gains(model), extension_fields(as_trained(model)), stored)
        with Calls() as calls:
            loss(model, [practice((TRAINED, length))[0]])["loss"].backward()
        largest.append(calls.largest)
    assert largest[0] == largest[1]


@pytest.mark.parametrize(
    "family", [*(pytest.param(name, marks=pytest.mark.slow) for name in OF_OUR_BACKBONE[:-1]), "hybrid"]
)
def test_training_changes_only_attention(family):
    model = original(family)
    before = {name: p.clone() for name, p in model.state_dict().items()}
    log = lc.train_recall(model, tokenizer(), DOCUMENTS, 1024, method="yarn", steps=10)
    changed = {name.split(".")[-2] for name, p in model.state_dict().items() if not torch.equal(p, before[name])}
    assert "o_proj" in changed and changed <= {"q_proj", "q_norm", "conv1d", "o_proj"}
    assert all(p.requires_grad and p.grad is None for p in model.parameters()) and not model.training
    assert log[0].keys() >= {"step", "loss", *WEIGHTS}


@pytest.mark.parametrize("family", ["mistral", "phi3"])
def test_a_window_in_every_layer_is_the_teachers_length_and_is_lifted(family):
    model = lc.from_checkpoint(small_model(family, max_position_embeddings=TRAINED, sliding_window=64).to(DEVICE))
    ids = tokens(1, TRAINED)
    lc.train_recall(model, tokenizer(), DOCUMENTS, steps=3)
    assert model.config.attended_length == TRAINED and is_trained(model.config)
    close(logits(model, ids), logits(as_stock(model, family), ids), 1e-4)


def test_a_method_that_the_familys_config_cannot_state_is_not_tried():
    methods = {found["method"] for found in recall_extensions(adopt_config(small_config("phimoe")), 128, None, None)}
    assert methods == {"abf"}


def test_queries_that_experts_give_are_refused():
    with pytest.raises(lc.InputError, match="cannot change queries"):
        HeadGains().attach(lc.from_checkpoint(small_model("jetmoe")))


def test_training_brings_unseen_short_text_nearer_to_the_teacher():
    ids = tokens(8, TRAINED, seed=5)
    wanted = logits(original("llama"), ids).log_softmax(2)

    def divergence_after(learning_rate):
        model, documents = original("llama"), [{"input_ids": tokens(3000).tolist()}]
        lc.train_recall(model, tokenizer(), documents, 1024, method="linear", steps=48, learning_rate=learning_rate)
        return (wanted.exp() * (wanted - logits(model, ids).log_softmax(2))).sum(2).mean()

    assert divergence_after(0.03) < 0.8 * divergence_after(1e-9)


def test_half_precision_weights_and_an_untrained_extension():
    model = lc.extend_context(original("qwen3").bfloat16(), 1024, "self_extend")
    lc.train_recall(model, tokenizer(), DOCUMENTS, steps=3)
    exported = lc.to_stock(model)
    assert exported.dtype == torch.bfloat16 and exported.config.max_position_embeddings == 1024
    assert model.config.extension["method"] in ("yarn", "abf") and model.config.self_extend is None
    assert exported.config.rope_parameters != lc.to_stock(original("qwen3")).config.rope_parameters
    assert logits(exported, tokens(1, 600)).isfinite().all()


def test_it_takes_the_rope_with_the_least_loss_and_a_second_run_goes_further(caplog):
    model = original("llama")
    with caplog.at_level("INFO", "hf_longctx"):
        lc.train_recall(model, tokenizer(), DOCUMENTS, 1024, steps=2)
    tried = re.findall(r"Loss (\S+) with .*low_freq_factor (\S+), high_freq_factor (\S+),", caplog.text)
    first = dict(model.config.rope)
    losses = [(float(loss), float(low), float(high)) for loss, low, high in tried]
    assert len(losses) > 3 and min(losses)[1:] == (first["low_freq_factor"], first["high_freq_factor"])
    assert recall_extensions(model.config, 1024, None, None) == []
    lc.train_recall(model, tokenizer(), DOCUMENTS, 2048, steps=1)
    assert model.config.rope == first | {"factor": 2 * first["factor"]} and len(model.config.history["runs"]) == 2


@pytest.mark.parametrize(("family", "methods"), [("llama", {"llama3"}), ("qwen3", {"yarn", "abf"}), ("lfm2", {"abf"})])
def test_the_method_is_one_that_the_family_s_servers_apply(family, methods):
    assert {own["method"] for own in recall_extensions(original(family).config, 1024, None, None)} == methods


def test_a_run_that_fails_leaves_the_model_as_it_was():
    model, ids = original("llama"), tokens(1, 50)
    with pytest.raises(lc.InputError, match="training stopped"):
        lc.train_recall(model, tokenizer(), DOCUMENTS, 1024, method="yarn", steps=6, learning_rate=1e5)
    assert model.config.extension is None and torch.equal(logits(model, ids), logits(original("llama"), ids))


@pytest.mark.parametrize("flag", ["", "--load_in_4bit", "--gradient_checkpointing"])
def test_a_stopped_stage_resumes_to_the_same_weights(cli, caplog, flag):
    line = "train --model llama --objective recall --max_length 128 --data texts --eval_documents 0 --use_cpu"
    line += f" --max_steps 4 --save_steps 2 --output_dir out --json {flag}"
    cli(line)
    unbroken = stop_before("checkpoint-4")
    cli(f"{line} --resume")
    assert "Resuming from out/checkpoint-2" in caplog.text and Path("out/model.safetensors").read_bytes() == unbroken


def test_in_4_bits_it_saves_the_plain_weights_times_its_gains(cli):
    line = "train --model llama --objective recall --max_length 128 --data texts --eval_documents 0 --use_cpu --json"
    cli(f"{line} --max_steps 2 --load_in_4bit --output_dir out")
    before, after = (lc.from_checkpoint(name).model.layers[0] for name in ("llama", "out"))
    gains = after.mixer.q_proj.weight / before.mixer.q_proj.weight
    assert torch.equal(after.mixer.k_proj.weight, before.mixer.k_proj.weight) and gains[:, 0].std() > 0
    close(gains, gains[:, :1].expand_as(gains))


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
        (tiny_config(sliding_window=32), (32, None, None), "beyond its window"),
        (tiny_config("self_extend"), (32, None, None), "above its own 32"),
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
