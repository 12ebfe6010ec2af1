"""Loads a saved or published model with the Auto classes alone, and continues a text.

python examples/auto_model.py runs/quickstart "def fibonacci(n):"
"""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

source, text = sys.argv[1:]

# The stub beside the weights imports the installed package. After `import hf_longctx`, no trust is needed.
model = AutoModelForCausalLM.from_pretrained(source, trust_remote_code=True)
tokenizer = AutoTokenizer.from_pretrained(source)

output = model.generate(**tokenizer(text, return_tensors="pt"), max_new_tokens=20, prefill_chunk_size=2048)
print(tokenizer.decode(output[0]))
