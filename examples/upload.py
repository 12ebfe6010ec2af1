"""Extends a checkpoint, and publishes it privately with its tokenizer and a card. Run `hf auth login` first.

python examples/upload.py HuggingFaceTB/SmolLM2-135M my-name/smollm2-16k
"""

import sys

import hf_longctx as lc

source, repo_id = sys.argv[1:]

model = lc.extend_context(lc.from_checkpoint(source), 16_384, method="yarn")
print(model.push_to_hub(repo_id, private=True).commit_url)
