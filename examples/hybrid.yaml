# A small hybrid with all three kinds of layer, from scratch, in packed rows of 16,384 tokens:
#   hf-longctx train examples/hybrid.yaml --data FOLDER_OF_BOOKS
architecture:
  mixers: [mamba1, mamba2, attention, mamba1]
  hidden_size: 128
  intermediate_size: 384
  mlp_layers: [2, 3]
  num_attention_heads: 2
  num_key_value_heads: 1
  mamba2_state_size: 64
  rope_theta: 500000
  residual_in_fp32: true
  tie_word_embeddings: true
tokenizer: HuggingFaceTB/SmolLM2-135M
max_length: 16384

data: builtin:python
eval_documents: 2

learning_rate: 1e-2
weight_decay: 0.1
max_steps: 40
warmup_steps: 5
logging_steps: 5
gradient_checkpointing: false
save_strategy: "no"
output_dir: runs/hybrid
