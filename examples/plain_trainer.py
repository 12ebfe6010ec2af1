"""Extends a checkpoint, and fine-tunes it on packed rows with transformers' own Trainer."""

import argparse

from transformers import AutoTokenizer, Trainer, TrainingArguments

import hf_longctx as lc

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
parser.add_argument("--data", default="builtin:python")
parser.add_argument("--length", type=int, default=16_384)
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--output", default="runs/plain-trainer")
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(options.model)
model = lc.extend_context(lc.from_checkpoint(options.model, dtype="float32"), options.length, method="yarn")
rows = lc.pack_dataset(lc.load_documents(options.data, tokenizer), options.length)

args = TrainingArguments(
    options.output, max_steps=options.steps, per_device_train_batch_size=1, gradient_checkpointing=True
)
trainer = Trainer(model, args, lc.PackingCollator(), rows, processing_class=tokenizer)
trainer.train()
trainer.save_model()
