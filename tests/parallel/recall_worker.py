"""Run under torchrun: a command of recall training, which notes the most bytes of weights that each rank holds."""

import os
import sys
from pathlib import Path

from torch.nn.modules.module import register_module_forward_hook

from hf_longctx.cli import main
from hf_longctx.training.engine import ranks

models, held = [], []
shard, read_layer = ranks.shard, ranks.read_layer


def note():
    held.append(sum(getattr(p, "_local_tensor", p).untyped_storage().nbytes() for p in models[0].parameters()))


def noted_shard(model, accelerator):
    models.append(model)
    note()
    shard(model, accelerator)


def noted_read(layer):
    read_layer(layer)
    note()


def in_a_layer(module, *_):
    if held and type(module).__name__.endswith("MLP"):
        note()


if __name__ == "__main__":
    ranks.shard, ranks.read_layer = noted_shard, noted_read
    register_module_forward_hook(in_a_layer)
    try:
        main(sys.argv[1:])
    finally:
        Path(f"held-{os.environ['RANK']}").write_text(str(max(held)))
