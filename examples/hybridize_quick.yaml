# Half of SmolLM-135M's layers become Mamba-2, in a run that two CPU cores can do.
model: HuggingFaceTB/SmolLM-135M
objective: hybrid
keep: 0.5
max_steps: 120

# The new layers learn only the kind of text that they see, so put your own files and folders here.
data: builtin:reference  # Python's language reference
output_dir: runs/hybrid-quick
