# PLaMo's way to a long-context chat model: ABF, two SFT stages at the long length, then DPO at the original one.
# Sized for two CPU cores. On a GPU, drop lora_rank, and pose and row_length from the SFT stages,
# and raise max_steps.
#
# data/ holds your own files. The long samples come from two aligned files:
#   for form in batch chat; do
#     hf-longctx data synthesize english.txt japanese.txt --document-ids ids.tsv --form $form --length 2048 \
#       --instruction "Translate into Japanese." --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct \
#       --output data/translation-$form.jsonl
#   done
model: HuggingFaceTB/SmolLM2-135M-Instruct
max_length: 16384
method: abf
method_params: {rope_theta: 500000}

lora_rank: 8
learning_rate: 3e-4
logging_steps: 1
save_steps: 2
save_total_limit: 1
eval_documents: 1
gradient_checkpointing: false
output_dir: runs/plamo

stages:
  - objective: sft
    data:
      - {path: data/instructions.json, weight: 1}
      - {path: data/translation-batch.jsonl, weight: 1}
    across_documents: true
    overflow: split_texts  # a chat keeps the answers that fit in a row
    row_length: 2048
    pose: true
    max_steps: 3

  - objective: sft
    data:
      - {path: data/chats.json, weight: 1}
      - {path: data/translation-chat.jsonl, weight: 1}
    across_documents: true
    overflow: split_texts  # a chat keeps the answers that fit in a row
    row_length: 2048
    pose: true
    max_steps: 3

  - objective: dpo
    data: data/preferences.json
    dpo_params: {beta: 0.1}
    row_length: 192  # only the shortest pairs. On a GPU, PLaMo's limit is the original length: 8192
    per_device_train_batch_size: 2
    num_train_epochs: 2
