# Half of SmolLM-135M's layers become Mamba-2, in a run that two CPU cores can do.
model: HuggingFaceTB/SmolLM-135M
objective: hybrid
keep: 0.5
max_steps: 96

# The model writes most of the text itself. For the rest, put your own files and folders here.
data: builtin:reference  # Python's language reference
output_dir: runs/hybrid-quick
