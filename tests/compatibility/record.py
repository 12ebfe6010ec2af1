"""Stores what this release writes, in a folder named after its format version. A stored folder never changes.

python -m tests.compatibility.record
"""

import contextlib
import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file

import hf_longctx as lc
from hf_longctx.cli import main
from hf_longctx.models.config import FORMAT_VERSION
from tests.helpers import logits, tiny, tokenizer

IDS = torch.arange(5, 45)[None]
RECIPE = """model: hybrid
data: text.txt
max_length: 64
method: abf
max_steps: 2
save_steps: 1
learning_rate: 1e-2
optim: adamw_torch
use_cpu: true
eval_documents: 0
output_dir: run
"""


def record():
    sizes = {"hidden_size": 12, "num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 10}
    models = {
        "decoder": lc.extend_context(tiny(**sizes), 64, "yarn").cpu(),
        "hybrid": tiny("hybrid", **sizes).cpu(),
    }
    tokenizer().save_pretrained("hybrid")
    for name, model in models.items():
        model.save_pretrained(name)
    models["adapter"] = lc.add_lora(lc.extend_context(lc.from_checkpoint("hybrid"), 128, "longrope"), rank=2).eval()
    for name, parameter in models["adapter"].named_parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * ("lora_B" in name)
    models["adapter"].save_pretrained("adapter")

    Path("text.txt").write_text("The tide comes in at six. " * 2)
    Path("recipe.yaml").write_text(RECIPE)
    with contextlib.suppress(SystemExit):
        main(["train", "recipe.yaml"])
    models["run"] = lc.from_checkpoint("run")
    save_file({name: logits(model, IDS)[0] for name, model in models.items()}, "logits.safetensors")
    for path in Path("run").iterdir():  # leaves a run that was stopped after its first step
        if path.name not in ("settings.json", "checkpoint-1"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    Path("run/checkpoint-1/training_args.bin").unlink()  # resuming does not read it


if __name__ == "__main__":
    (folder := Path(__file__).with_name(f"format-{FORMAT_VERSION}")).mkdir()
    with contextlib.chdir(folder):
        record()
