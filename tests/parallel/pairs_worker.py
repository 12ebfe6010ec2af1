"""Run under torchrun: one step of DPO in each way of using several ranks."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from tests.training.pairs import PAIRS, ours

RANKS = int(os.environ.get("WORLD_SIZE", "1"))
_FSDP, _SEQUENCE = {"fsdp": True}, {"sequence_parallel_size": 2}
_COPY = {"params": {"precompute_ref_log_probs": False}}
CASES = [
    *((kind, False, way) for kind in ("decoder", "hybrid") for way in ({}, _FSDP, _SEQUENCE, _FSDP | _SEQUENCE)),
    ("hybrid", True, _FSDP | _SEQUENCE),
    ("lm_infinite", False, _FSDP | _SEQUENCE | _COPY),
    ("qwen3_5_text", False, _SEQUENCE),
    ("gemma2", True, _FSDP),
    ("gemma2", False, _SEQUENCE),
]


def main(folder):
    steps = []
    for kind, lora, way in CASES:
        step = ours(folder, kind, lora, per_device_train_batch_size=len(PAIRS) // RANKS, **way)
        sizes = [(getattr(p, "_local_tensor", p).numel(), p.numel()) for p in step.model.parameters()]
        steps.append((step.gradients, step.log, step.tokens, sum(own for own, _ in sizes) / sum(n for _, n in sizes)))
    if dist.get_rank() == 0:
        torch.save(steps, Path(folder, "steps.pt"))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
