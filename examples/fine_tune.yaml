# Plain fine-tuning: SmolLM2-135M from 8,192 to 16,384 tokens, in a short LoRA run that two CPU cores can do.
model: HuggingFaceTB/SmolLM2-135M
max_length: 16384
method: yarn

data: builtin:python  # Python's language reference and standard library; or your own files and folders
eval_documents: 1

# PoSE: rows of 2,048 tokens take their positions from all 16,384. On a GPU, drop both lines and train at full length.
row_length: 2048
pose: true

lora_rank: 8
learning_rate: 2e-4
max_steps: 10
warmup_steps: 1
logging_steps: 2
gradient_checkpointing: false  # rows this short fit without it
save_strategy: "no"
output_dir: runs/fine-tuned
