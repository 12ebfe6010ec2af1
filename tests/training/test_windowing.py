"""Choosing the layers that keep full attention, and what becomes of the model afterwards."""

import copy
import json
import random
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import hf_longctx as lc
from hf_longctx.data.encode import Encoder
from hf_longctx.models.windows import set_windows, window_fields
from hf_longctx.ops.logprobs import IGNORE
from hf_longctx.training.recall.text import Texts
from hf_longctx.training.windowing import choose
from hf_longctx.training.windowing.rows import write_row
from hf_longctx.training.windowing.trials import Trials
from tests.helpers import DEVICE, ROOT, close, logits, stock, tiny, tokenizer, tokens

LENGTH = 384
PLAIN = {"rope_type": "default", "rope_theta": 10_000.0}
DOCUMENTS = [{"input_ids": tokens(2000).tolist()}]


def extended(method="yarn", kind="decoder", **fields):
    return lc.extend_context(tiny(kind, **{"num_hidden_layers": 4} | fields), LENGTH, method)


def windowed(model=None, keep=0.25, **options):
    model = model or extended()
    return model, lc.window_layers(model, tokenizer(), DOCUMENTS, keep, samples=1, **options)


def a_row(window=24, seed=0):
    return write_row(Texts([DOCUMENTS]), Encoder(tokenizer()), LENGTH, window, random.Random(seed))


def with_windows(model, layers):
    other = copy.deepcopy(model)
    set_windows(other.config, layers, window_fields(model.config, None, None, True))
    return other


def answers_loss(row, found):
    return F.cross_entropy(found[0, -len(row.labels) : -1], torch.tensor(row.labels[1:], device=DEVICE)).item()


def test_no_document_ends_inside_a_row():
    end = tokenizer().eos_token_id
    row = write_row(Texts([[{"input_ids": [*range(40, 60), end]}]]), Encoder(tokenizer()), LENGTH, 24, random.Random(0))
    assert len(row.text + row.questions) == LENGTH and end not in row.text


@pytest.mark.parametrize("seed", range(5))
def test_every_answer_lies_beyond_the_window(seed):
    row = a_row(seed=seed)
    far, near = (tokenizer().decode(part) for part in (row.text[:-24], row.text[-24:]))
    answers = tokenizer().decode([0 if label == IGNORE else label for label in row.labels]).split("<end>")
    answers = list(filter(None, answers))
    assert len(row.text + row.questions) == LENGTH and len(answers) >= 4
    assert all(answer in far and answer not in near for answer in answers)


@pytest.mark.parametrize(("kind", "layers"), [("decoder", 4), ("hybrid", 6)])
@pytest.mark.parametrize("method", ["yarn", "longrope", "self_extend"])
@torch.no_grad()
def test_a_trial_gives_what_plain_passes_give(method, kind, layers):
    """The trial's layer reads the text through its window too, but the later layers' states do not show that."""
    model, row = extended(method, kind, num_hidden_layers=layers, final_multiplier=0.5), a_row()
    text, questions = (torch.tensor([part], device=DEVICE) for part in (row.text, row.questions))
    first, *candidates = model.config.attention_layers
    base = with_windows(model, [first])
    trials, cache = Trials(model, base.config, row, candidates), DynamicCache()
    assert trials.loss == pytest.approx(answers_loss(row, logits(base, torch.cat([text, questions], 1))), abs=1e-4)
    base(text, cache=cache)
    for index in candidates:
        other, own, mixed = with_windows(model, [first, index]), DynamicCache(), copy.deepcopy(cache)
        other(text, cache=own)
        mixed.layers[index] = own.layers[index]
        wanted = answers_loss(row, logits(other, questions, cache=mixed))
        assert abs(wanted - trials.loss) > 1e-3 and trials.loss + trials.cost(index) == pytest.approx(wanted, abs=1e-4)


def test_of_two_layers_that_stand_in_for_each_other_one_is_kept(monkeypatch):
    """Either of the layers 2 and 5 suffices. Alone, each seems cheaper than layer 0 or 7."""

    def measure(model, config, rows, candidates):
        def loss(windows):
            alone = {0: 0.5, 7: 0.4, 2: 0.2, 5: 0.001}
            return sum(alone.get(index, 0.01) for index in windows) + 3 * ({2, 5} <= windows)

        windows = set(config.window_layers)
        return loss(windows), {index: loss(windows | {index}) - loss(windows) for index in candidates}

    monkeypatch.setattr(choose, "_measure", measure)
    assert windowed(extended(num_hidden_layers=8))[1]["full_layers"] == [0, 2]


def test_the_report_describes_the_model():
    before, (model, report) = extended(), windowed()
    config, row, sizes = model.config, a_row(), []
    assert config.full_attention_layers == report["full_layers"] and len(config.window_layers) == 3
    assert (config.sliding_window, config.sink_tokens, config.window_rope) == (LENGTH // 16, 10, PLAIN)
    last = {cost["layer"]: cost["cost"] for cost in report["costs"] if cost["round"] == 2}
    assert len(report["costs"]) == 4 and [max(last, key=last.get)] == report["full_layers"]
    for own, name in ((before, "loss_before"), (model, "loss_after")):
        cache = DynamicCache()
        found = logits(own, torch.tensor([row.text + row.questions], device=DEVICE), cache=cache)
        assert report[name] == pytest.approx(answers_loss(row, found), abs=1e-4)
        sizes.append(sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers))
    assert report["cache_share"] == pytest.approx(sizes[1] / sizes[0])


def test_windows_keep_the_rope_that_was_trained():
    model = extended()
    model.config.history = {"runs": [{"extension": {"method": "yarn", "parameters": dict(model.config.rope)}}]}
    trained = dict(model.config.rope)
    assert window_fields(model.config, 100, None, True)["window_rope"] == trained
    lc.extend_context(model, 2 * LENGTH)
    assert window_fields(model.config, 100, None, True)["window_rope"] == trained != model.config.rope
    assert window_fields(model.config, 100, None, False)["window_rope"] is None


@pytest.mark.parametrize("method", ["abf", "self_extend"])
def test_another_extension_leaves_the_windows_alone(method):
    model, ids = with_windows(extended(), [0, 2]), tokens(1, 80)
    close(logits(lc.extend_context(model, LENGTH, method), ids), logits(with_windows(extended(method), [0, 2]), ids))


def test_a_model_with_windows_gets_more_of_the_same():
    model, first = windowed(keep=0.5, window=12, sinks=2)
    with pytest.raises(lc.InputError, match="windows of 12 tokens with 2 sinks already"):
        windowed(model, window=20)
    second = windowed(model)[1]
    assert set(second["full_layers"]) < set(first["full_layers"]) and (second["window"], second["sinks"]) == (12, 2)


def test_it_saves_and_so_does_an_adapter_on_it(tmp_path):
    extended().save_pretrained(tmp_path / "base")
    model, ids = with_windows(lc.from_checkpoint(tmp_path / "base").to(DEVICE), [0, 1, 3]), tokens(1, 80)
    wanted = logits(model, ids)
    model.save_pretrained(tmp_path / "model")
    close(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "model").to(DEVICE), ids), wanted)
    assert "3 attention with a window, 1 attention" in (tmp_path / "model" / "README.md").read_text()
    lc.add_lora(model, 2).save_pretrained(tmp_path / "adapter")
    close(logits(lc.from_checkpoint(tmp_path / "adapter").to(DEVICE), ids), wanted)


@pytest.mark.parametrize("method", ["yarn", "self_extend"])
def test_it_trains_on_packed_rows_and_in_chunks(method):
    model, ids = with_windows(extended(method), [0, 3]).train(), tokens(1, 120)
    weight, positions = model.get_input_embeddings().weight, torch.arange(120, device=DEVICE)[None] % 60
    wanted = torch.autograd.grad(model(ids.view(2, 60), labels=ids.view(2, 60)).loss, weight)[0]
    for chunk_size in (None, 25):
        weight.grad = None
        model(ids, position_ids=positions, labels=ids, chunk_size=chunk_size).loss.backward()
        close(weight.grad, wanted, 1e-4)


def test_recall_training_keeps_the_windows_and_gives_them_its_rope():
    plain = tiny(num_hidden_layers=2, max_position_embeddings=128)
    model = with_windows(plain, [0])
    for own in (plain, model):
        lc.train_recall(own, tokenizer(), DOCUMENTS, 512, steps=1)
    set_windows(plain.config, [0], window_fields(plain.config, 8, None, True))
    assert model.config.window_rope == model.config.rope
    close(logits(model, tokens(1, 80)), logits(plain, tokens(1, 80)))


def test_export():
    def qwen():
        return lc.extend_context(lc.from_checkpoint(stock("qwen3")), LENGTH)

    model, ids = windowed(qwen(), sinks=0, original_rope=False)[0], tokens(1, 80)
    close(logits(lc.to_stock(model), ids), logits(model, ids))
    unextended = windowed(lc.from_checkpoint(stock("qwen3", max_position_embeddings=LENGTH)), sinks=0)[0]
    close(logits(lc.to_stock(unextended), ids), logits(unextended, ids))
    llama = lc.extend_context(lc.from_checkpoint(stock("llama")), LENGTH)  # Ministral lacks its biases
    cases = [(qwen(), 0, True, "window_rope"), (qwen(), 3, False, "sink_tokens=3"), (llama, 0, False, "sliding_window")]
    for model, sinks, original_rope, feature in cases:
        set_windows(model.config, [1], window_fields(model.config, None, sinks, original_rope))
        with pytest.raises(lc.InputError, match=f"no form for {feature}.*neither sinks nor a RoPE"):
            lc.to_stock(model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": 25}, "between 0 and 1"),
        ({"keep": float("nan")}, "between 0 and 1"),
        ({"keep": 0.9}, "none to window"),
        ({"window": 0}, "at least 1"),
        ({"window": 33}, "trained to"),
        ({"sinks": -1}, "at least 0"),
        ({"sinks": 400}, "nothing lies beyond"),
        ({"length": 1000}, "Extend it first"),
        ({"length": 60}, "no room for facts"),
        ({"model": tiny("mamba1")}, "none to window"),
        ({"model": stock("llama")}, "from_checkpoint"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_changes_nothing(options, message):
    model = options.get("model") or extended()
    before = model.config.to_dict()
    with pytest.raises(lc.InputError, match=message):
        windowed(**options | {"model": model})
    assert model.config.to_dict() == before


def test_the_command(cli):
    cli(f"extend llama long --max-length {LENGTH} --method yarn --dtype bfloat16")
    report = cli("window long short --data texts --keep 0.3 --window 16 --samples 1 --json")
    model = lc.from_checkpoint("short", dtype="auto")
    assert model.config.full_attention_layers == report["full_layers"] and model.config.sliding_window == 16
    assert model.dtype == torch.bfloat16 and Path("short", "tokenizer.json").is_file()
    assert "What a window costs" in cli("window long shown --data texts --dtype float32 --samples 1")
    assert "already in use" in cli("window long short --data texts", fails=True)
    assert "neither sinks" in cli("export short plain", fails=True)


def test_a_recipe_extends_windows_and_trains(cli):
    stages = [{"objective": "window", "window_params": {"keep": 0.3, "samples": 1}}, {"objective": "pretrain"}]
    recipe = {"model": "llama", "data": "texts", "max_length": LENGTH, "method": "yarn", "max_steps": 1}
    Path("recipe.yaml").write_text(json.dumps(recipe | {"stages": stages, "use_cpu": True, "eval_documents": 0}))
    cli("train recipe.yaml --output_dir run")
    first, last = lc.from_checkpoint("run/stage-1"), lc.from_checkpoint("run")
    assert len(last.config.window_layers) == 2 and last.config.window_layers == first.config.window_layers
    assert (last.config.rope["rope_type"], last.config.window_rope["rope_type"]) == ("yarn", "default")
    assert not torch.equal(first.lm_head.weight, last.lm_head.weight)
    window, tuning = last.config.history["runs"]
    assert (window["data"], window["extension"], tuning["extension"]["method"]) == (["texts"], None, "yarn")
    for bad, message in {"{keap: 0.5}": "Did you mean 'keep'", "{window: 1k}": "trained to"}.items():
        assert message in cli("train recipe.yaml --output_dir other --window_params", bad, fails=True)
    assert not Path("other").exists()


@pytest.mark.slow
def test_smollm_keeps_the_layers_that_copy():
    name = "HuggingFaceTB/SmolLM-135M"
    model, vocabulary = lc.from_checkpoint(name, dtype="float32"), AutoTokenizer.from_pretrained(name)
    documents = [{"input_ids": vocabulary((ROOT / "LICENSE").read_text()).input_ids}]
    report = lc.window_layers(model, vocabulary, documents, samples=1)
    assert {14, 18} <= set(report["full_layers"]) and report["loss_after"] < report["loss_before"] + 0.3
