# Qwen3-8B from 40,960 to 131,072 tokens on one H100. docs/guides/large.md has the flags for eight.
# It has run only on a small model and a CPU.
model: Qwen/Qwen3-8B
max_length: 128k  # no method is named, so recall training makes the extension first

data: books/  # long documents or chats of your own
lora_rank: 16
max_steps: 800  # one row each, so about 100 million tokens
warmup_steps: 20
output_dir: runs/qwen3-128k
