"""What a recipe does by default is right, or the recipe is refused."""

import json
import logging
import random
import tempfile
from pathlib import Path

import pytest

import hf_longctx as lc
from hf_longctx.cli import main
from hf_longctx.outputs.whole import locked
from tests.helpers import close, logits, stock, tiny, tokens

TRAIN = "train --model llama --output_dir out --max_steps 1 --json"
UNMEASURED = f"{TRAIN} --eval_documents 0"


def prose(words, seed=0):
    rng = random.Random(seed)
    return " ".join("".join(rng.choices("abcdefghijklmnop", k=5)) for _ in range(words))


def write_records(name, records):
    Path(name).write_text("\n".join(map(json.dumps, records)))


def runs_in(folder):
    return lc.from_checkpoint(folder).config.history["runs"]


def test_a_repeated_flag_drops_no_source(cli):
    cli(f"{UNMEASURED} --data texts/a.txt --data texts/b.txt")
    assert runs_in("out")[0]["data"] == ["a.txt", "b.txt"]


def test_an_extension_without_a_method_begins_with_recall_on_the_same_text(cli, monkeypatch):
    Path("book.txt").write_text(prose(300))
    given = []
    monkeypatch.setattr("hf_longctx.training.recipe.verdict.verdict_on", lambda *args, **_: given.append(args))
    report = cli(f"{TRAIN} --data book.txt --max_length 64 --lora_rank 2 --learning_rate 1e-3")
    assert [stage["objective"] for stage in (*report["earlier_stages"], report)] == ["recall", "sft"]
    recall, tuning = runs_in("out")
    assert recall["data"] == tuning["data"] == ["book.txt"] and recall["extension"] == tuning["extension"]
    assert recall["settings"]["learning_rate"] != tuning["settings"]["learning_rate"] == 1e-3
    ((document,),) = [args[3] for args in given]
    assert len(document["input_ids"]) == 1800 // 5  # so neither stage has trained on any of it


def test_a_stage_that_can_have_no_recall_stage_trains_its_extension_itself(cli, caplog):
    report = cli(f"{UNMEASURED} --data texts --max_length 64 --streaming")
    assert not report["earlier_stages"] and "No recall stage can go before stage 1" in caplog.text


@pytest.mark.parametrize(("kind", "window"), [("decoder", None), ("hybrid", 9)])
def test_a_model_with_a_window_in_every_layer_reaches_max_length(kind, window, cli):
    tiny(kind, sliding_window=9).save_pretrained("llama")
    cli(f"{UNMEASURED} --data texts --max_length 64")
    config = lc.from_checkpoint("out").config
    assert (config.context_length, config.sliding_window) == (64, window)


def test_a_stopped_run_of_the_first_format_gets_no_recall_stage_and_keeps_its_pairs(cli, caplog):
    pytest.importorskip("trl")
    write_records("pairs.jsonl", [{"prompt": "?" * n, "chosen": " yes", "rejected": " no"} for n in (5, 40)])
    Path("out").mkdir()
    stage = {"model": "llama", "objective": "dpo", "max_length": 64, "row_length": None, "data": ["pairs.jsonl"]}
    Path("out/settings.json").write_text(json.dumps({"stages": [stage]}))
    report = cli(f"{UNMEASURED} --data pairs.jsonl --objective dpo --max_length 64 --resume")
    assert not report["earlier_stages"] and "1 of 2 pairs are longer than 32" in caplog.text


def test_dpo_keeps_pairs_up_to_max_length_and_ends_between_two_log_lines(cli, caplog):
    pytest.importorskip("trl")
    write_records("pairs.jsonl", [{"prompt": "?" * n, "chosen": " yes", "rejected": " no"} for n in (5, 40, 50)])
    line = "train --model llama --output_dir out --eval_documents 0 --objective dpo --data pairs.jsonl"
    assert "reward margin" in cli(f"{line} --max_length 64 --method abf --num_train_epochs 1")
    assert "dropped" not in caplog.text and runs_in("out")[0]["progress"]["steps"] == "3 of 3"


@pytest.mark.parametrize("flags", ["", "--streaming"])
def test_dpo_drops_a_pair_only_beyond_a_length_that_the_user_gave(flags, cli, caplog):
    pytest.importorskip("trl")
    write_records("pairs.jsonl", [{"prompt": "?" * n, "chosen": " yes", "rejected": " no"} for n in (40, 5)])
    line = f"{UNMEASURED} --objective dpo --data pairs.jsonl {flags}"
    assert "max_length: 45, or drop them with row_length: 32" in cli(line, fails=True)
    cli(f"{line} --row_length 32")
    assert "longer than 32 tokens" in caplog.text


@pytest.mark.parametrize("params", ["{loss_type: [sigmiod]}", "{loss_type: exo_pair}", "{f_divergence_type: js}"])
def test_what_trl_refuses_is_one_line_before_the_model_loads(params, cli):
    pytest.importorskip("trl")
    Path("llama/model.safetensors").unlink()
    assert "dpo_params: " in cli(f"{TRAIN} --objective dpo --data texts --dpo_params", params, fails=True)


def test_extending_on_documents_that_are_all_short(cli):
    write_records("short.jsonl", [{"text": prose(4, seed)} for seed in range(20)])
    line = f"{UNMEASURED} --data short.jsonl --max_length 128 --method yarn"
    for flags in ("", "--streaming", "--packing concatenate"):
        assert "No token would see further back than 24 tokens" in cli(f"{line} {flags}", fails=True)
    for flags, longest in {"--across_documents": 120, "--row_length 32": 24}.items():
        cli(f"{line} {flags} --output_dir {longest}")
        assert runs_in(str(longest))[0]["settings"]["row_length"] == longest


def test_short_documents_do_not_train_an_extension_that_the_model_came_with(cli):
    write_records("short.jsonl", [{"text": prose(4, seed)} for seed in range(20)])
    for method in ("yarn", "self_extend"):
        cli(f"extend llama {method} --max-length 128 --method {method}")
    line = "train --output_dir out --max_steps 1 --eval_documents 0 --data short.jsonl"
    assert "would not learn to read 128" in cli(f"{line} --model yarn", fails=True)
    cli(f"{line} --model self_extend")  # which has nothing to learn


def test_every_file_of_questions_is_read(cli):
    write_records("good.jsonl", [{"context": "It rains.", "question": "Why?", "answer": "Clouds"}])
    line = f"{TRAIN} --data texts --eval_questions missing.jsonl --eval_questions good.jsonl"
    assert "missing.jsonl" in cli(line, fails=True)


def test_a_perplexity_on_a_few_tokens_stays_off_the_card(cli):
    Path("tiny.txt").write_text("The tide is in.")
    assert sum(span["tokens"] for span in cli(f"{TRAIN} --data tiny.txt")["perplexity"]) == 2
    cli("eval perplexity out --data tiny.txt --output run")
    assert "so few tokens" in cli("eval compare run --card out", fails=True)
    assert "## Evaluation" not in Path("out/README.md").read_text()


def test_a_copy_of_eval_data_is_not_trained_on(cli, caplog):
    Path("copy.txt").write_bytes(Path("texts/a.txt").read_bytes())
    assert "also in eval_data" in cli(f"{TRAIN} --data texts/a.txt --eval_data copy.txt", fails=True)
    (stage,) = cli(f"{TRAIN} --data texts --eval_data copy.txt --dry-run")["stages"]
    assert stage["tokens"] == len(Path("texts/b.txt").read_text()) + 1


def test_a_lora_is_merged_into_float32(cli):
    stock("llama", eos_token_id=0, bos_token_id=None).bfloat16().save_pretrained("llama")
    cli(f"{UNMEASURED} --data texts --dtype bfloat16 --lora_rank 2 --learning_rate 1e-5")
    merged, original = lc.from_checkpoint("out", dtype="auto"), lc.from_checkpoint("llama", dtype="float32")
    name, ids = "model.layers.0.mlp.up_proj.weight", tokens(1, 20)
    assert (merged.get_parameter(name) != original.get_parameter(name)).float().mean() > 0.9
    close(logits(merged, ids), logits(lc.from_checkpoint("out/checkpoint-1", dtype="float32"), ids))


def test_the_lock_lies_beside_the_output(cli, monkeypatch, tmp_path):
    with locked(Path("out")):
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "texts"))
        assert "Another run" in cli(f"{TRAIN} --data texts", fails=True)


def test_a_log_has_no_escape_codes(cli, capsys):
    capsys.readouterr()
    with pytest.raises(SystemExit):
        main([*TRAIN.split(), "--data", "texts", "--eval_strategy", "steps", "--logging_steps", "1"])
    log = capsys.readouterr().err
    assert "'loss'" in log and "\x1b" not in log and "\r" not in log


def test_a_failed_verdict_keeps_the_model_and_pushes_only_when_told(cli, hub, monkeypatch, capsys):
    monkeypatch.setattr("hf_longctx.training.recipe.verdict.verdict_on", lambda *_, **__: {"worked": False})
    monkeypatch.setattr("hf_longctx.training.recipe.job.headline", lambda _: {})
    line = f"{TRAIN} --data texts --max_length 64 --method abf --push_to_hub --hub_model_id me/run"
    for flags in ("", "--resume --push_failed"):
        with pytest.raises(SystemExit) as stop:
            main(f"{line} {flags}".split())
        assert stop.value.code == 3 and json.loads(capsys.readouterr().out)["verdict"]["worked"] is False
        assert Path("out/model.safetensors").is_file() and bool(hub.repos["me/run"]) == bool(flags)


def test_a_run_resumes_after_the_disk_filled_during_its_verdict(cli):
    resource = pytest.importorskip("resource")
    stock("llama", eos_token_id=0, bos_token_id=None, max_position_embeddings=512).save_pretrained("llama")
    Path("book.txt").write_text(prose(2000))
    line = f"{TRAIN} --data book.txt --max_length 640 --method abf --row_length 32 --verdict_rows 1"
    usual, logger = resource.getrlimit(resource.RLIMIT_FSIZE), logging.getLogger("hf_longctx")

    def fill_the_disk(record):
        if "Measuring the verdict" in record.getMessage():
            resource.setrlimit(resource.RLIMIT_FSIZE, (300, usual[1]))
            return False
        return True

    logger.addFilter(fill_the_disk)
    try:
        with pytest.raises(SystemExit) as stop:
            main(line.split())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
        logger.removeFilter(fill_the_disk)
    assert stop.value.code == 1
    with pytest.raises(SystemExit) as stop:
        main([*line.split(), "--resume"])
    assert stop.value.code in (0, 3) and "### Verdict" in Path("out/README.md").read_text()
