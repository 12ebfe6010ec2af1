"""Trains a LoRA adapter on an extended model. The saved adapter remembers the extension."""

import argparse

from transformers import AutoTokenizer

import hf_longctx as lc

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
parser.add_argument("--data", default="builtin:python")
parser.add_argument("--length", type=int, default=16_384)
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--output", default="runs/lora")
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(options.model)
model = lc.extend_context(lc.from_checkpoint(options.model, dtype="float32"), options.length, method="yarn")
adapted = lc.add_lora(model, rank=8, also_train=["norms"])
rows = lc.pack_dataset(lc.load_documents(options.data, tokenizer), options.length)

args = lc.LongCtxTrainingArguments(options.output, max_steps=options.steps, learning_rate=2e-4)
trainer = lc.LongCtxTrainer(adapted, args, train_dataset=rows, processing_class=tokenizer)
trainer.train()
trainer.save_model()

merged = lc.from_checkpoint(options.output)
print(f"The merged model reads {merged.config.context_length:,} tokens.")
