# SmolLM-135M from 2,048 to 16,384 tokens, by a longer run of recall training.
model: HuggingFaceTB/SmolLM-135M
max_length: 16384
objective: recall
max_steps: 300

# This ramp slows fewer pairs than the one that the stage would choose, so it costs less on short text and takes longer to learn.
method: llama3
method_params: {low_freq_factor: 2, high_freq_factor: 16}
learning_rate: 0.012

# Prose like the text that the model is to read is better: put your own books here.
data: [{path: "builtin:reference", weight: 3}, {path: "builtin:python", weight: 1}]
output_dir: runs/recall-16k
