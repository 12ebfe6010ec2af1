"""Shards the model with FSDP2, and splits each row over all the ranks.

torchrun --nproc_per_node 8 examples/several_ranks.py --length 131072
"""

import argparse
import os

import torch
from transformers import AutoTokenizer

import hf_longctx as lc

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
parser.add_argument("--data", default="builtin:python")
parser.add_argument("--length", type=int, default=16_384)
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--output", default="runs/several-ranks")
options = parser.parse_args()

args = lc.LongCtxTrainingArguments(
    options.output,
    max_steps=options.steps,
    fsdp=True,
    sequence_parallel_size=int(os.environ.get("WORLD_SIZE", 1)),
    bf16=torch.cuda.is_available(),
    use_cpu=not torch.cuda.is_available(),
)
tokenizer = AutoTokenizer.from_pretrained(options.model)
model = lc.extend_context(lc.from_checkpoint(options.model, dtype="float32"), options.length, method="yarn")
with args.main_process_first():  # the other ranks then read the cache
    rows = lc.pack_dataset(lc.load_documents(options.data, tokenizer), options.length)

trainer = lc.LongCtxTrainer(model, args, train_dataset=rows, processing_class=tokenizer)
trainer.train()
trainer.save_model()
