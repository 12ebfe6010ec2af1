# One of three models of equal size. `python -m benchmarks.three_models` gives each its tokenizer and data.
architecture:
  mixers: [mamba1]
  num_hidden_layers: 7
  hidden_size: 128
  tie_word_embeddings: true
  initializer_range: 0.05  # the default of 0.02 suits wider models
max_length: 512
packing: concatenate
train_sampling_strategy: sequential  # the first rows are a drill in copying
eval_documents: 0

per_device_train_batch_size: 4
gradient_accumulation_steps: 1
learning_rate: 2e-3
adam_beta2: 0.98
weight_decay: 0.1
max_steps: 3500
warmup_steps: 200
logging_steps: 100
gradient_checkpointing: false
save_strategy: "no"
