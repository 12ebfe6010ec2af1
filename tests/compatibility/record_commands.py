"""Stores what this release's commands write, in a folder named after the release. A stored folder never changes.

python -m tests.compatibility.record_commands
"""

import contextlib
import json
import random
import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

import hf_longctx as lc
from hf_longctx.cli import main
from hf_longctx.models.config import FORMAT_VERSION
from tests.helpers import jitter, logits, tiny, tokenizer

IDS = torch.arange(5, 29)[None]
MODELS = (
    *("olmo-extended", "olmo-adapter", "grouped", "windowed", "searched", "experts"),
    *("recalls", "exported", "qlora/adapter"),
)
REPORTS = ("perplexity", "recall", "retrieval", "longbench", "qa")
SEARCH = "extend llama searched --max-length 640 --method longrope --search book.txt --search-documents 1 --budget 2"

_SIZES = {"vocab_size": 97, "hidden_size": 12, "intermediate_size": 10, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 512, "initializer_range": 0.2}
_SIZES |= {"tie_word_embeddings": True, "eos_token_id": 0, "bos_token_id": None, "pad_token_id": None}
_TRAIN = "train --data book.txt --max_steps 2 --learning_rate 1e-2 --use_cpu --save_strategy no"
_COMMANDS = (
    "extend olmo olmo-extended --max-length 1024 --method yarn",
    "extend llama grouped --max-length 1024 --method self_extend --verdict --data book.txt --samples 1",
    "window grouped windowed --data book.txt --keep 0.5 --window 16 --length 1024 --samples 1",
    SEARCH,
    f"{_TRAIN} --model llama --max_length 1024 --objective recall --eval_documents 1 --output_dir recalls",
    "export recalls exported",
    f"{_TRAIN} --model wide --lora_rank 2 --load_in_4bit --eval_documents 0 --output_dir qlora",
    "eval perplexity recalls --data book.txt --short-length 128 --output reports/perplexity",
    "eval recall recalls --data book.txt --samples 1 --output reports/recall",
    "eval retrieval recalls --lengths 512 --depths 0.5 --samples 1 --output reports/retrieval",
    "eval longbench recalls --data 2wikimqa.jsonl --output reports/longbench",
    "eval qa llama recalls --data questions.jsonl --max-new-tokens 4 --output reports/qa",
    "train stages.yaml",
)
_STAGES = """model: llama
data: book.txt
max_length: 1024
use_cpu: true
eval_documents: 0
output_dir: stages
stages:
  - {objective: recall, max_steps: 1}
  - {objective: window, window_params: {keep: 0.5, window: 16, length: 1024, samples: 1}}
  - objective: pretrain
    data: note.txt
    lora_rank: 2
    lora_targets: [q_proj]
    max_steps: 2
    save_steps: 1
    learning_rate: 1e-2
    optim: adamw_torch
"""


def record():
    torch.manual_seed(0)
    _write_inputs()
    for line in _COMMANDS:
        try:
            main(line.split())
        except SystemExit as stop:
            assert not stop.code, line

    adapted = lc.add_lora(lc.extend_context(lc.from_checkpoint("olmo"), 2048, "abf"), rank=2, targets=["v_proj"])
    for name, parameter in adapted.named_parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * ("lora_B" in name)
    adapted.save_pretrained("olmo-adapter")
    tiny("medley", hidden_size=12, num_attention_heads=2, num_key_value_heads=1).cpu().save_pretrained("experts")

    found = {name: logits(lc.from_checkpoint(name, dtype="float32"), IDS)[0] for name in (*MODELS, "stages")}
    save_file(found, "logits.safetensors")
    _keep_only(Path("stages"), "settings.json", "stage-1", "stage-2", "checkpoint-1")  # stopped after one step
    _keep_only(Path("qlora"), "adapter")
    for unread in ("*.png", "training_args.bin"):
        for path in Path().rglob(unread):
            path.unlink()


def _write_inputs():
    wide = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "dtype": "bfloat16"}
    for name, family, fields in [("llama", "llama", {}), ("olmo", "olmo2", {}), ("wide", "llama", wide)]:
        config = AutoConfig.for_model(family, **_SIZES | fields)
        jitter(AutoModelForCausalLM.from_config(config)).save_pretrained(name)
        tokenizer().save_pretrained(name)
    rng = random.Random(0)
    words = ("".join(rng.choices("abcdefghijklmnop", k=5)) + "." * (rng.random() < 0.2) for _ in range(1200))
    Path("book.txt").write_text(" ".join(words))
    Path("note.txt").write_text(note := "The tide comes in at six.")
    Path("questions.jsonl").write_text(json.dumps({"context": note, "question": "When?", "answer": "six"}))
    Path("2wikimqa.jsonl").write_text(json.dumps({"context": note, "input": "When?", "answers": ["six"]}))
    Path("stages.yaml").write_text(_STAGES)


def _keep_only(folder, *names):
    for path in folder.iterdir():
        if path.name not in names:
            shutil.rmtree(path) if path.is_dir() else path.unlink()


if __name__ == "__main__":
    (folder := Path(__file__).with_name(f"format-{FORMAT_VERSION}-commands-{lc.__version__}")).mkdir()
    with contextlib.chdir(folder):
        record()
