"""Run under torchrun: one training step in each way of using several ranks, against one process's."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

import hf_longctx as lc
from benchmarks.small_families import small_model
from hf_longctx.layers import tiles
from hf_longctx.ops.check import relative_error
from tests.helpers import gradients, tiny, tokens

# Rows of lengths that divide among no number of ranks. The second document of each crosses from rank to rank.
ROWS = [
    {"input_ids": tokens(sum(sizes), seed=sum(sizes)).tolist(), "position_ids": [i for n in sizes for i in range(n)]}
    for sizes in [(3, 40, 4), (1, 27, 9), (2, 3), (20, 33)]
]
MODELS = {"decoder": {"num_attention_heads": 3, "num_key_value_heads": 1}, "hybrid": {}, "lm_infinite": {}}
MODELS["medley"] = {}
# Stock classes: with windows, capped scores, learnt sinks, shared keys, latent attention, and a RoPE that grows.
STOCK = ["gemma3_text", "gemma2", "gpt_oss", "gemma4_text", "deepseek_v3", "olmo2 dynamic"]


def arguments(folder, **fields):
    usual = {"max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "save_strategy": "no"}
    return lc.LongCtxTrainingArguments(
        folder, use_cpu=not torch.cuda.is_available(), disable_tqdm=True, **usual | fields
    )


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def one_step(folder, kind, lora=False, **fields):
    def build():
        model = tiny(kind, **MODELS[kind]) if kind in MODELS else lc.from_checkpoint(small_model(kind.split()[0]))
        if kind.endswith("dynamic"):  # its frequencies depend on the whole document's length
            lc.extend_context(model, 4 * model.config.context_length, "dynamic")
        if lora:
            model = lc.add_lora(model, 2)
            for parameter in (p for name, p in model.named_parameters() if "lora_B" in name):
                torch.nn.init.normal_(parameter, std=0.1)
        return model.train()

    args = arguments(folder, gradient_accumulation_steps=len(ROWS) // dist.get_world_size(), logging_steps=1, **fields)
    alone, model, seen, found = build(), build(), [], {}
    loss = alone(**{name: t.to(alone.device) for name, t in lc.PackingCollator()(ROWS).items()}).loss
    wanted = gradients(alone, loss)

    def before_update(*_):
        found.update({name: whole(p.grad).clone() for name, p in model.named_parameters() if p.requires_grad})

    model.get_input_embeddings().register_forward_hook(lambda _, given, __: seen.append(given[0].shape[1]))
    trainer = lc.LongCtxTrainer(model, args, train_dataset=ROWS)
    with register_optimizer_step_pre_hook(before_update):
        trainer.train()
    moved = [alone.get_parameter(name) - whole(model.get_parameter(name)) for name in wanted]  # SGD at a rate of 1
    return {
        "loss": abs(trainer.state.log_history[0]["loss"] / loss.item() - 1),
        "gradient": max(relative_error(found[name], wanted[name]) for name in wanted),
        "update": relative_error(*(torch.cat([t.flatten() for t in parts]) for parts in (moved, wanted.values()))),
        "tokens": seen,
        "share": sum(getattr(p, "_local_tensor", p).numel() for p in model.parameters()) / alone.num_parameters(),
    }


def resumed(folder):
    """A bf16 hybrid under FSDP: does resuming from a sharded checkpoint end where an unbroken run does?"""
    ends = []
    for checkpoint in (None, f"{folder}/checkpoint-1"):
        steps = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1}
        args = arguments(folder, fsdp=True, optim="adamw_torch", learning_rate=0.01, keep_bf16_weights=True, **steps)
        trainer = lc.LongCtxTrainer(tiny("hybrid").bfloat16(), args, train_dataset=ROWS)
        trainer.train(checkpoint)
        ends.append({name: whole(p) for name, p in trainer.model.named_parameters()})
    trainer.save_model(f"{folder}/final")
    dist.barrier()
    loaded = lc.from_checkpoint(f"{folder}/final", dtype="auto").state_dict()
    return all(torch.equal(p, ends[1][name]) and torch.equal(p.cpu(), loaded[name]) for name, p in ends[0].items())


def main(folder):
    ranks, results = arguments(folder).world_size, {}
    tiles.CPU_TILE_BYTES = tiles.TILE_BYTES = 8000
    ways = {
        "ddp": {},
        "fsdp": {"fsdp": True},
        "sequence": {"sequence_parallel_size": ranks},
        "sequence and fsdp": {"sequence_parallel_size": 2, "fsdp": True},
        "sequence and ddp": {"sequence_parallel_size": 2, "gradient_checkpointing": False},
        "chunks": {"chunk_size": 16},
    }
    for way, fields in ways.items():
        results |= {f"{way}: {kind}": one_step(folder, kind, **fields) for kind in MODELS}
        results[f"{way}: lora"] = one_step(folder, "hybrid", lora=True, **fields)
    tiles.CPU_TILE_BYTES = tiles.TILE_BYTES = 500
    results |= {f"{way}: a stock class": one_step(folder, "gemma2", **ways[way]) for way in ("ddp", "fsdp")}
    results |= {f"sequence: {kind}": one_step(folder, kind, **ways["sequence"]) for kind in STOCK}
    for lora in (False, True):
        results[f"sequence and fsdp: gemma, {lora=}"] = one_step(folder, STOCK[0], lora, **ways["sequence and fsdp"])
    Path(folder, f"{dist.get_rank()}.json").write_text(json.dumps({"steps": results, "resumed": resumed(folder)}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
