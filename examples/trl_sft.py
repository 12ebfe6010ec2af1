"""Fine-tunes with TRL's SFTTrainer and its own packing, which is exact on these models. Needs the dpo extra."""

import argparse

import torch
from transformers import AutoTokenizer
from trl import SFTConfig, SFTTrainer

import hf_longctx as lc

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
parser.add_argument("--data", default="builtin:python")
parser.add_argument("--length", type=int, default=16_384)
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--output", default="runs/trl")
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(options.model)
model = lc.extend_context(lc.from_checkpoint(options.model, dtype="float32"), options.length, method="yarn")
documents = lc.load_documents(options.data, tokenizer)

args = SFTConfig(
    options.output,
    packing=True,
    max_length=options.length,
    max_steps=options.steps,
    per_device_train_batch_size=1,
    bf16=torch.cuda.is_available(),
)
trainer = SFTTrainer(model, args, train_dataset=documents, processing_class=tokenizer)
trainer.train()
trainer.save_model()
