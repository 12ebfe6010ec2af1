# SmolLM-135M from 2,048 to 16,384 tokens, by a longer run of recall training. Its result has not been measured.
model: HuggingFaceTB/SmolLM-135M
max_length: 16384
objective: recall
max_steps: 1200

# Prose like the text that the model is to read is better: put your own books here.
data: [{path: "builtin:reference", weight: 3}, {path: "builtin:python", weight: 1}]
output_dir: runs/recall-16k
