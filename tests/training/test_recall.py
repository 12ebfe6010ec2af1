import random
import re

import pytest
import torch

import hf_longctx as lc
from hf_longctx.data.encode import Encoder
from hf_longctx.evaluation import quiz
from hf_longctx.models.extension import as_trained
from hf_longctx.training.recall import facts, train
from hf_longctx.training.recall.episodes import Episode, Piece, Scene, hidden_states
from hf_longctx.training.recall.extension import recall_extension
from hf_longctx.training.recall.matching import Effort, match
from hf_longctx.training.recall.optimizer import RotatedAdam
from hf_longctx.training.recall.reading import sample_keys
from hf_longctx.training.recall.rows import LONG_ROWS, RowWriter
from hf_longctx.training.recall.student import Student
from hf_longctx.training.recall.text import Texts, own_texts
from tests.flash import Calls
from tests.helpers import DEVICE, close, logits, stock, tiny, tiny_config, tokenizer, tokens

TRAINED = 256
DOCUMENTS = [{"input_ids": tokens(size, seed=size).tolist()} for size in (3000, 40)]
# Biases, windows in some layers, q and k norms, partial rotation beside Mamba, a gated output with offset norms,
# attention inside a parallel mixer, and a convolution before attention.
FAMILIES = ["llama", "qwen2", "qwen3", "bamba", "qwen3_5_text", "falcon_h1", "hybrid"]


def original(family, **fields):
    if family == "hybrid":
        return tiny("hybrid", max_position_embeddings=TRAINED)
    return lc.from_checkpoint(stock(family, max_position_embeddings=TRAINED, **fields))


def writer(seed=0):
    rng = random.Random(seed)
    return RowWriter(Texts([DOCUMENTS]), [tokens(64).tolist()], facts.FactMaker(Encoder(tokenizer()), rng), rng)


def student_of(model, std=0.0):
    student = Student(model, as_trained(model.config), random.Random(0))
    for parameter in student.parameters():
        torch.nn.init.normal_(parameter, std=std)
    return student


def rows_read_by(student):
    rows = writer().write(TRAINED, 1024, 2)
    match(student, rows, Effort(1, 1, 0.0, 1.0), practised=False)
    return rows


@pytest.mark.parametrize(("length", "seed"), [(40, 0), (1024, 1), (8192, 2), (10**6, 3)])
def test_each_answer_of_a_row_is_a_copy_of_its_source(length, seed):
    for row in writer(seed).write(TRAINED, length, 0).long:
        ids, asking = torch.tensor(row.ids), (row.sources >= 0).nonzero()[:, 0]
        assert len(row) == min(max(length, LONG_ROWS[0]), LONG_ROWS[-1]) and len(asking) > 50
        assert torch.equal(ids[asking + 1], ids[row.sources[asking]]) and (row.sources[asking] < asking).all()


def test_no_document_ends_between_a_fact_and_its_question():
    rows, end = writer(), tokenizer().eos_token_id
    rows.texts = Texts([[{"input_ids": [*range(40, 60), end]}]])
    written = rows.write(TRAINED, 1024, 1)
    assert all(end not in row.ids for row in written.long) and end in written.short[0].ids


def test_the_model_s_own_texts_follow_the_seed_and_hold_no_special_token():
    model, encoder = original("llama"), Encoder(tokenizer())
    texts = own_texts(model, encoder, 64, seed=1)
    assert texts == own_texts(model, encoder, 64, seed=1) != own_texts(model, encoder, 64, seed=2)
    assert not {token for text in texts for token in text} & set(encoder.tokenizer.all_special_ids)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_folded_weights_compute_what_was_trained(family):
    model = lc.extend_context(original(family), 1024)
    student = student_of(model, std=0.05)
    row = rows_read_by(student).long[0]
    begin = 500 if family in FAMILIES[:3] else 0  # a piece has no recurrent state of what lies before it
    (found,) = hidden_states(student, [Scene(student, row, [Piece(begin, row.ids[begin : begin + 40])])])
    student.fold()
    folded = model if family == "hybrid" else lc.to_stock(model)
    close(model.lm_head(found), logits(folded, torch.tensor([row.ids[: begin + 40]], device=DEVICE))[0, begin:], 1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_within_its_length_the_teacher_is_the_original(family):
    student = student_of(lc.extend_context(original(family), 1024), std=0.05)
    row = rows_read_by(student).short[0]
    (found,) = hidden_states(student, [Scene(student, row, [Piece(0, row.ids)])], teacher=True)
    close(student.model.lm_head(found), logits(original(family), torch.tensor([row.ids], device=DEVICE))[0])


def test_beyond_its_length_the_teacher_sees_far_keys_at_one_distance():
    student = student_of(lc.extend_context(original("llama"), 1024))
    layer, ones = student.layers[0], torch.ones(4)
    q, k = (torch.randn(1, n, p.out_features, device=DEVICE) for n, p in ((1, layer.q_proj), (4, layer.k_proj)))
    far = student.view(torch.tensor([900]), torch.tensor([1, 30, 500, 890]), ones).teacher_scores(layer, q, k, -2.0)
    near = student.view(torch.tensor([224]), torch.tensor([1, 71, 71, 214]), ones).teacher_scores(layer, q, k, 0.0)
    close(far, near + torch.tensor([0, -2, -2, 0], device=DEVICE), 1e-4)


def test_sampled_keys_stand_for_the_whole_row():
    keys, weights = sample_keys(10_000, [range(500, 600)], 2000, 3.0, random.Random(0))
    assert set(keys[weights == 1].tolist()) == {*range(4), *range(500, 600)}
    assert weights.sum() == pytest.approx(30_000, rel=0.05) and len(keys) < 2300


def test_a_key_s_weight_counts_as_that_many_keys():
    student = student_of(original("llama"), std=0.05)
    layer, mixing = student.layers[0], student.mixings[0]
    q, k = (torch.randn(1, n, p.out_features, device=DEVICE) for n, p in ((1, layer.q_proj), (2, layer.k_proj)))

    def attended(chosen, weights):
        view = student.view(torch.tensor([200]), torch.tensor([0, 77])[chosen], torch.tensor(weights))
        return view.attend(layer, q, k[:, chosen], k[:, chosen], mixing)

    close(attended([0, 1], [1.0, 3.0]), attended([0, 1, 1, 1], [1.0] * 4))


def test_an_episode_reaches_any_length_at_the_same_cost():
    rows, largest = rows_read_by(student_of(original("llama"))), []
    for length in (4096, 4_000_000):
        student = student_of(lc.extend_context(original("llama"), length))
        episode = Episode(student, rows, writer().facts.group(2, most_tokens=128))
        assert length / 16 < episode.quiz.views[False].queries.max() < length
        with Calls() as calls:
            sum(episode.losses().values()).backward()
        largest.append(calls.largest)
    assert largest[0] == largest[1]


@pytest.mark.parametrize("family", [*(pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES[:-1]), "hybrid"])
def test_training_changes_only_queries_and_keys_and_nears_the_teacher(family):
    model, ids = original(family), tokens(4, TRAINED, seed=5)
    before, wanted = {name: p.clone() for name, p in model.named_parameters()}, logits(model, ids).log_softmax(2)
    log = lc.train_recall(model, tokenizer(), DOCUMENTS, 1024, method="linear", steps=12)
    changed = {name.split(".")[-2] for name, p in model.named_parameters() if not torch.equal(p, before[name])}
    assert changed and changed <= {"q_proj", "k_proj", "q_norm", "k_norm", "conv1d"}
    assert all(p.requires_grad and p.grad is None for p in model.parameters()) and not model.training
    assert log[-1].keys() == {"step", "facts", "passages", "far_text", "short_text"}

    def divergence(student):
        return (wanted.exp() * (wanted - logits(student, ids).log_softmax(2))).sum(2).mean()

    assert divergence(model) < divergence(lc.extend_context(original(family), 1024, "linear"))


def test_half_precision_weights_and_an_untrained_extension():
    model = lc.extend_context(original("qwen3").bfloat16(), 1024, "self_extend")
    lc.train_recall(model, tokenizer(), DOCUMENTS, steps=3)
    exported = lc.to_stock(model)
    assert exported.dtype == torch.bfloat16 and exported.config.max_position_embeddings == 1024
    assert exported.config.rope_parameters["rope_type"] == "yarn" and logits(exported, tokens(1, 600)).isfinite().all()


def test_the_rope_suits_the_family_and_a_second_run_goes_further():
    model = original("llama")
    lc.train_recall(model, tokenizer(), DOCUMENTS, 1024, steps=1)
    first = dict(model.config.rope)
    assert first["rope_type"] == "llama3" and recall_extension(model.config, 1024, None, None) is None
    lc.train_recall(model, tokenizer(), DOCUMENTS, 2048, steps=1)
    assert model.config.rope == first | {"factor": 2 * first["factor"]} and len(model.config.history["runs"]) == 2


def test_a_run_that_fails_leaves_the_model_as_it_was(monkeypatch):
    model, ids = original("llama"), tokens(1, 50)
    monkeypatch.setitem(train._WEIGHTS, "far_text", torch.nan)
    with pytest.raises(lc.InputError, match="not finite in step 1"):
        lc.train_recall(model, tokenizer(), DOCUMENTS, 1024, steps=2)
    assert model.config.extension is None and torch.equal(logits(model, ids), logits(original("llama"), ids))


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
        recall_extension(config, *arguments)


def test_training_and_the_measure_share_no_wording_names_or_values():
    def words(texts):
        return set(re.findall(r"[a-z]{4,}", re.sub(r"{\w*}", "", " ".join(texts).lower())))

    vocabulary = tokenizer()
    vocabulary.add_tokens([f" {word}" for word in (*quiz.NAMES.split(), "locker", "Lisbon", "garden")])
    maker = facts.FactMaker(Encoder(vocabulary), random.Random(0))
    assert (maker.names, maker.nouns) == (["Lisbon"], ["garden"])
    made = [vocabulary.decode(fact.ids) for _ in range(100) for pair in maker.group(4) for fact in pair]
    assert not words(made) & words([*quiz.WORDINGS, quiz.NAMES])
    assert not any(int(number) in quiz.VALUES for number in re.findall(r"\d+", " ".join(made)))


def test_the_optimiser_moves_a_matrix_by_its_rate_along_one_direction():
    """Plain Adam would move each of the 16 · 16 entries by the rate, which is 16 times as far."""
    left, right = (torch.nn.functional.normalize(torch.randn(2, 16, 1, device=DEVICE), dim=1) for _ in range(2))
    matrix = torch.nn.Parameter(torch.zeros(2, 16, 16, device=DEVICE))
    matrix.grad = 3 * left @ right.mT
    RotatedAdam([matrix], 0.01, eps=1e-3).step()
    close(matrix, -0.01 * left @ right.mT, 1e-3)
