# Half of SmolLM-135M's layers become Mamba-2, in a longer run than hybridize_quick.yaml.
model: HuggingFaceTB/SmolLM-135M
objective: hybrid
keep: 0.5
max_steps: 256

# Text like that which the model is to read is better: put your own books here.
data: builtin:reference  # Python's language reference
output_dir: runs/hybrid
