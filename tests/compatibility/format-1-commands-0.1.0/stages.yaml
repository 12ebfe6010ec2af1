model: llama
data: book.txt
max_length: 1024
use_cpu: true
eval_documents: 0
output_dir: stages
stages:
  - {objective: recall, max_steps: 1}
  - {objective: window, window_params: {keep: 0.5, window: 16, length: 1024, samples: 1}}
  - objective: pretrain
    data: note.txt
    lora_rank: 2
    lora_targets: [q_proj]
    max_steps: 2
    save_steps: 1
    learning_rate: 1e-2
    optim: adamw_torch
