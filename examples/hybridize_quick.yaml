# Half of SmolLM-135M's layers become Mamba-2, in a run that two CPU cores can do.
model: HuggingFaceTB/SmolLM-135M
objective: hybrid
keep: 0.5
max_steps: 120

data: builtin:reference  # Python's language reference; better, your own files and folders
output_dir: runs/hybrid-quick
