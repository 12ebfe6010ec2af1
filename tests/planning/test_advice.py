"""`plan` with --gpu or --cpu says what to run."""

import json
import shlex
from pathlib import Path

import pytest

from hf_longctx.planning.devices import GPUS
from tests.helpers import tiny_config

QWEN3_8B = {"model_type": "qwen3", "vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 12288}
QWEN3_8B |= {"num_hidden_layers": 36, "num_attention_heads": 32, "head_dim": 128, "max_position_embeddings": 40960}
GEMMA3_12B = {"model_type": "gemma3_text", "vocab_size": 262208, "hidden_size": 3840, "intermediate_size": 15360}
GEMMA3_12B |= {"num_hidden_layers": 48, "num_attention_heads": 16, "head_dim": 256, "sliding_window": 1024}


@pytest.fixture
def jobs(cli):
    for name, fields in {"qwen": QWEN3_8B, "gemma": GEMMA3_12B}.items():
        Path(name).mkdir()
        Path(name, "config.json").write_text(json.dumps(fields | {"num_key_value_heads": 8, "dtype": "bfloat16"}))
    return lambda line: cli(f"plan {line} --json")["answer"]["jobs"]


@pytest.mark.parametrize(
    ("line", "settings"),
    [
        ("qwen --gpu h100", {"lora_rank": 16}),
        ("qwen --gpu h100 --devices 8", {"fsdp": True}),
        ("gemma --gpu h100 --devices 8", {"fsdp": True, "sequence_parallel_size": 4}),
        ("qwen --gpu rtx4090", {"lora_rank": 16, "load_in_4bit": True, "offload_checkpoints": True}),
    ],
)
def test_the_simplest_settings_for_128k(line, settings, jobs):
    tuning = jobs(f"{line} --length 128k")["fine_tuning"]
    assert tuning["fits"] and tuning["settings"] == settings
    assert tuning["command"].startswith("torchrun --nproc_per_node 8 " if "devices" in line else "hf-longctx train")


@pytest.mark.parametrize(
    ("devices", "settings"), [("h100", {}), ("l4 --devices 8", {"fsdp": True}), ("l4", {"load_in_4bit": True})]
)
def test_recall_comes_first_and_costs_the_same_at_any_length(devices, settings, jobs):
    near, far = (jobs(f"qwen --length {length} --gpu {devices}") for length in ("128k", "1280k"))
    assert list(near) == ["recall", "fine_tuning"] and "--model runs/recall " in near["fine_tuning"]["command"]
    assert near["recall"]["fits"] and near["recall"]["settings"] == settings
    assert all(near["recall"][name] == far["recall"][name] for name in ("device_bytes", "host_bytes", "hours"))


def test_a_model_that_takes_no_recall_training_is_only_tuned(jobs, cli):
    tiny_config("mamba1").save_pretrained("mamba")
    assert "--model mamba " in jobs("mamba --length 1k --gpu h100")["fine_tuning"]["command"]
    assert cli("plan mamba --length 1k --gpu h100").startswith("Recall training needs a model with RoPE")


def test_the_command_for_recall_runs_in_the_way_that_was_planned(jobs, cli):
    recall = jobs("llama --length 128 --cpu")["recall"]
    (stage,) = cli(f"{recall['command'].replace('DATA', 'texts').partition(' ')[2]} --dry-run --json")["stages"]
    assert (stage["steps"], stage["memory_bytes"]) == (recall["steps"], recall["device_bytes"])


def test_the_hours_follow_the_usual_rule(jobs):
    """Six FLOPs for each weight and token, and two more with checkpointing, at 40% of the card's rate."""
    tuning = jobs("qwen --length 512 --tokens 1000m --gpu h100 --devices 8")["fine_tuning"]
    weights = 8.19e9 - 151936 * 4096  # looking up embeddings takes none
    wanted = 8 * weights * 1000 * 2**20 / (8 * 0.4 * 989e12) / 3600
    assert tuning["hours"] == pytest.approx(wanted, rel=0.02) and tuning["steps"] * 8 * 512 == 1000 * 2**20


def test_what_cannot_fit_or_be_planned_is_said(jobs, cli):
    shown = cli("plan gemma --length 128k --gpu l4")
    assert "tokens does not fit" in shown and "runs/tuned" not in shown
    assert all(name in cli("plan gemma --length 1k --gpu tpu", fails=True) for name in GPUS)
    assert "needs --gpu or --cpu" in cli("plan gemma --length 1k --tokens 1m", fails=True)


@pytest.mark.parametrize("flags", ["", "--lora-rank 2 --no-checkpointing", "--precision bfloat16"])
def test_the_command_runs_in_the_way_that_was_planned(flags, jobs, cli):
    tuning = jobs(f"llama --length 32 --tokens 96 --cpu {flags}")["fine_tuning"]
    words = shlex.split(tuning["command"].replace("DATA", "texts"))[1:]
    words[words.index("--model") + 1] = "llama"
    (stage,) = cli(f"{' '.join(words)} --dry-run --json")["stages"]
    assert (stage["steps"], stage["memory_bytes"]) == (3, tuning["device_bytes"])
