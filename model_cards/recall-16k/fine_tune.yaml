# The plain fine-tuning that the card sets beside recall training: the same model and data, for at least as long.
model: HuggingFaceTB/SmolLM-135M
max_length: 16384
method: yarn

data: [{path: "builtin:reference", weight: 3}, {path: "builtin:python", weight: 1}]
row_length: 2048
pose: true

lora_rank: 8
learning_rate: 2e-4
max_steps: 190
warmup_steps: 10
gradient_checkpointing: false
save_strategy: "no"
output_dir: runs/fine-tuned-16k
