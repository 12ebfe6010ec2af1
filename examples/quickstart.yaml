# SmolLM-135M from 2,048 to 8,192 tokens, by recall training that two CPU cores can do.
model: HuggingFaceTB/SmolLM-135M
max_length: 8192
objective: recall

data: builtin:reference  # Python's language reference; or your own files and folders
output_dir: runs/quickstart
