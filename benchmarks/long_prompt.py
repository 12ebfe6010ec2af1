"""Peak memory and cache size of `generate` against the length of the prompt, on small random models.

python -m benchmarks.long_prompt
"""

import time

import torch
from transformers import AutoModelForCausalLM, DynamicCache

import hf_longctx as lc
from benchmarks.shared.measure import peak_bytes

SIZES = {"vocab_size": 256, "hidden_size": 64, "num_hidden_layers": 2}


def read(name: str, model: torch.nn.Module, length: int) -> None:
    ids, cache = torch.randint(256, (1, length)), DynamicCache()
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 4, "prefill_chunk_size": 4096, "cache": cache}
    start = time.perf_counter()
    peak = peak_bytes(lambda: model.generate(ids, **options), ids.device)
    cached = sum(t.untyped_storage().nbytes() for layer in cache.layers for t in layer.state.values())
    print(f"| {name} | {length:,} | {time.perf_counter() - start:.1f} | {peak / 2**20:,.0f} | {cached / 2**10:,.0f} |")


def main() -> None:
    decoder = lc.LongCtxConfig(**SIZES, intermediate_size=128, num_attention_heads=2, max_position_embeddings=256)
    configs = {
        "Mamba-1 and Mamba-2": lc.LongCtxHybridConfig(**SIZES, mixers=["mamba1", "mamba2"]),
        "lm_infinite": lc.extend_context(decoder, 1_000_004, "lm_infinite"),
    }
    print("| model | prompt | seconds | peak MiB | cache KiB |\n|---|---:|---:|---:|---:|")
    for name, config in configs.items():
        model = AutoModelForCausalLM.from_config(config).eval()
        model.generate(torch.zeros(1, 5000, dtype=torch.long), max_new_tokens=2)  # compiles the kernels
        for length in (10_000, 100_000, 1_000_000):
            read(name, model, length)


if __name__ == "__main__":
    main()
