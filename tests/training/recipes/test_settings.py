"""Reading recipes and flags, and resuming only with the settings that a run began with."""

import json
import os

import pytest

import hf_longctx as lc
from hf_longctx.training.recipe import resume
from hf_longctx.training.recipe.settings import read_settings

NEEDED = "--model m --output_dir o"


def recipe(folder, text, flags=""):
    (folder / "recipe.yaml").write_text(f"model: m\n{text}")
    return read_settings(folder / "recipe.yaml", flags.split())


def flagged(flags):
    (settings,) = read_settings(None, f"{NEEDED} {flags}".split()).stages
    return settings


def resumed(given):
    return resume.settle(given, resume.read_stored(given))


def test_every_list_and_mapping_may_repeat():
    flags = "--data a b --data=c --eval_data d --eval-data e --lora_rank 1 --lora_rank 2 --lora_targets f"
    flags += ' --lora_targets g --columns {"text":"h"} --columns {"prompt":"i"} --label_names j --label_names k'
    found = flagged(flags)
    assert (found.stage.data, found.stage.eval_data) == (["a", "b", "c"], ["d", "e"])
    assert (found.stage.lora_rank, found.stage.lora_targets) == (2, ["f", "g"])
    assert (found.stage.columns, found.arguments.label_names) == ({"text": "h", "prompt": "i"}, ["j", "k"])


def test_flags_are_written_as_in_stock_transformers():
    flags = "--bf16 --data d --use_cpu --gradient_checkpointing False --no_remove_unused_columns --max_steps -1"
    found = flagged(flags).arguments
    assert (found.bf16, found.gradient_checkpointing, found.remove_unused_columns) == (True, False, False)
    for flags, message in {"--data": "needs a value", "--seed 1 2": "Unexpected argument '2'"}.items():
        with pytest.raises(lc.InputError, match=message):
            flagged(flags)


def test_a_name_that_looks_like_a_number(tmp_path):
    found = recipe(tmp_path, "output_dir: 1.10\ndata: [007, {path: 2.50, weight: 2}]\nsave_strategy: no")
    assert found.run.output_dir == "1.10" and found.stages[0].arguments.save_strategy == "no"
    assert found.stages[0].stage.data == ["007", {"path": "2.50", "weight": 2}]


def test_a_key_at_the_top_goes_to_the_stages_that_take_it(tmp_path, caplog):
    stages = "stages: [{objective: window, weight_decay: 0.1}, {objective: dpo, packing: concatenate}, {}]"
    found = recipe(tmp_path, f"output_dir: o\ndata: d\nlora_rank: 2\npose: true\n{stages}", "--max_steps 2")
    assert [settings.arguments.learning_rate for settings in found.stages] == [5e-5, 1e-5, 2e-4]
    assert [message.partition(": ")[2] for message in caplog.messages] == ["weight_decay.", "packing."]


def test_resuming_needs_the_same_data(tmp_path):
    text = tmp_path / "texts" / "a.txt"
    text.parent.mkdir()
    text.write_text("one")
    given = recipe(tmp_path, f"output_dir: {tmp_path / 'out'}\nresume: true\ndata: [{text.parent}]")
    resume.claim_folder(resumed(given))
    text.write_text("one")
    resumed(given)
    text.write_text("two")
    os.utime(text, (0, 0))
    with pytest.raises(lc.InputError, match="has changed"):
        resumed(given)


def test_a_run_resumes_with_the_settings_as_the_first_format_wrote_them(tmp_path):
    stored = {"model": "m", "objective": "dpo", "data": ['{"path": "d", "weight": 2}'], "learning_rate": 5e-5}
    stored |= {"pose": False, "lr_scheduler_kwargs": '{"power": 2}', "include_num_input_tokens_seen": False}
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "settings.json").write_text(json.dumps({"stages": [stored]}))
    text = f"output_dir: {tmp_path / 'out'}\nresume: true\nobjective: dpo\ndata: {{path: d, weight: 2}}"
    (settings,) = resumed(recipe(tmp_path, f"{text}\nlr_scheduler_kwargs: {{power: 2}}")).stages
    assert settings.arguments.learning_rate == 5e-5
    with pytest.raises(lc.InputError, match="lr_scheduler_kwargs was"):
        resumed(recipe(tmp_path, text))


ALIASES = "\n".join(["a0: &a0 [x]", *(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]" for n in range(12))])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ALIASES, "aliases stand for"),
        ("learning_rate: -1", "learning_rate must be"),
        ("report_to: nowhere", "not installed"),
        ("stages: [{}, {push_to_hub: true}]", "push_to_hub belongs to the whole run"),
        ("per_device_train_batch_size: 0", "per_device_train_batch_size must be"),
        ("seed: -1", "seed must be"),
        ("use_liger_kernel: true", "use_liger_kernel does not apply"),
        ("fp16_full_eval: true", "takes no fp16_full_eval"),
        ("do_predict: true", "takes no do_predict"),
        ("resume_from_checkpoint: x", "Use --resume"),
        ("save_strategy: best", "needs a metric_for_best_model"),
        ("push_to_hub: true\nhub_strategy: checkpoint", "only its final model"),
        ("objective: dop", "Did you mean 'dpo'"),
        ("objective: dpo\npose: true", "A dpo stage takes no pose"),
        ("objective: window\nlora_rank: 2", "A window stage takes no lora_rank"),
        ("stages: [{}, {objective: dpo, pose: true}]", "A dpo stage takes no pose"),
        ("max_steps: true", "max_steps: Input should be a valid integer"),
        ("max_steps: [1, 2]", "takes one value"),
        ("packing: tight", "packing: Input should be 'best_fit' or"),
        ("stages: [{verdict_rows: 2}]", "belongs to the whole run"),
        *((f"{key}: {10**20}", f"{key} must be") for key in ("max_length", "row_length", "chunk_size")),
        (f"method_params: {{sliding_window: {10**20}}}", "sliding_window must be at most"),
    ],
    ids=lambda text: text[:20],
)
def test_recipes_that_are_refused(text, message, tmp_path):
    with pytest.raises(lc.InputError, match=message):
        recipe(tmp_path, f"output_dir: out\ndata: [d]\n{text}")
