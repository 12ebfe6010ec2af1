"""Reads a long prompt and answers it on a CPU, beside stock transformers, llama.cpp and the limit that memory sets.

python -m benchmarks.answering
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import tempfile
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from transformers import DynamicCache, PreTrainedModel

import hf_longctx as lc
from benchmarks.shared.measure import counts_cpu_time, peak_bytes, times
from benchmarks.shared.models import Clock, Model
from hf_longctx.compat import CACHE
from hf_longctx.models.decoding import cache as caching
from hf_longctx.planning.memory import cache_bytes

ANSWER = 48  # tokens
CONTENDERS = {
    "ours": {},
    "ours, in chunks": {"prefill_chunk_size": 2048},
    "stock": {},
    "stock, static cache": {"cache_implementation": "static"},
}


class Result(NamedTuple):
    first: float | None  # seconds to the first token
    token: float  # seconds for each later one
    peak: float | None  # bytes, above the weights


def answer(model: PreTrainedModel, length: int, options: dict[str, object]) -> Result:
    ids, clock = torch.randint(model.config.vocab_size, (1, length)), Clock()
    options = options | {"max_new_tokens": ANSWER, "do_sample": False, "eos_token_id": None, "streamer": clock}
    peak = peak_bytes(lambda: model.generate(ids, **options), ids.device)
    first, *later = (end - begin for begin, end in pairwise(clock.moments))
    return Result(first, statistics.median(later), peak)


def answer_unread(model: PreTrainedModel, length: int) -> Result:
    """Answer from a cache of random keys and values, which spares the time to read a prompt."""
    config, cache = model.config, DynamicCache()
    for index in range(config.num_hidden_layers):
        keys, values = (
            torch.rand(1, config.num_key_value_heads, length - 1, config.head_dim).to(model.dtype) for _ in range(2)
        )
        if isinstance(config, lc.LongCtxConfig):
            progress = caching.Progress(length - 1, torch.tensor([length - 1]))
            caching.write(cache, progress, index, {"keys": keys, "values": values})
        else:
            cache.update(keys, values, index)
    return Result(None, answer(model, length, {CACHE: cache}).token, None)


def limit(model: PreTrainedModel, length: int) -> Result:
    """The time to read the weights and the cache once, at the rate at which torch sums a gigabyte."""
    memory = torch.ones(1 << 28)
    rate = memory.nbytes / times({"sum": memory.sum}, rounds=1)["sum"]
    size = sum(p.nbytes for p in model.parameters()) + sum(
        cache_bytes(model.config, length, 0, model.dtype.itemsize).values()
    )
    return Result(None, size / rate, None)


def finds_llama_cpp() -> bool:
    is_there = bool(shutil.which("llama-bench") and find_spec("gguf"))
    if not is_there:
        print("llama.cpp is left out. It needs llama-bench on the PATH, and the gguf package.")
    return is_there


def write_gguf(stock: PreTrainedModel, path: Path) -> None:
    """Write the weights without a tokenizer, bfloat16 as float16. llama.cpp pairs RoPE otherwise, at no cost."""
    import gguf

    config, writer = stock.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in stock.named_parameters():
        dtype = torch.float32 if weight.ndim == 1 or weight.dtype == torch.float32 else torch.float16
        writer.add_tensor(names.get_name(name, [".weight"]), weight.detach().to(dtype).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_bench(path: Path, length: int, reads: bool) -> Result:
    """Time llama.cpp with its default settings. Its cache is float16, because `llama-bench` offers no float32."""

    def seconds(*test: object) -> float:
        options = "-m", path, "-t", torch.get_num_threads(), "-r", 1, "--no-warmup", "-o", "json", *test
        before = os.times()
        done = subprocess.run(["llama-bench", *map(str, options)], capture_output=True, check=True)
        _, _, user, system, elapsed = (later - earlier for earlier, later in zip(before, os.times()))
        share = (user + system) / elapsed if counts_cpu_time() else 1  # of the core; it reports the clock's time
        return share * json.loads(done.stdout)[0]["avg_ns"] / 1e9

    first = seconds("-p", length, "-n", 0) if reads else None
    return Result(first, seconds("-p", 0, "-n", ANSWER, "-d", length) / ANSWER, None)


def show(length: int, who: str, result: Result) -> None:
    first = "" if result.first is None else f"{result.first:,.2f}"
    peak = "" if result.peak is None else f"{result.peak / 2**20:,.0f}"
    print(f"| {length:,} | {who} | {first} | {1 / result.token:,.1f} | {peak} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.answering", description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[2048, 16_384, 65_536])
    parser.add_argument("--layers", type=int, default=4, help="of SmolLM2-135M's shape, which has 30")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--without", nargs="+", default=[], choices=[*CONTENDERS, "llama.cpp"], metavar="CONTENDER")
    parser.add_argument("--only-decoding", action="store_true", help="fill our cache and stock's with random values")
    args = parser.parse_args()
    if args.only_decoding:
        args.without += [name for name, options in CONTENDERS.items() if options]
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    shape = Model("llama", args.layers, 49_152 * args.layers // 30)  # the head keeps its share of the weights
    stock = shape.stock(getattr(torch, args.dtype), max_position_embeddings=max(args.lengths) + ANSWER).eval()
    ours = lc.from_checkpoint(stock, copy=False)
    models = {name: ours if name.startswith("ours") else stock for name in CONTENDERS if name not in args.without}

    def run(name: str, length: int) -> Result:
        model = models[name]
        return answer_unread(model, length) if args.only_decoding else answer(model, length, CONTENDERS[name])

    for name in models:  # this compiles the kernels
        run(name, 1024)

    has_llama_cpp = "llama.cpp" not in args.without and finds_llama_cpp()
    print(f"{args.dtype}, {args.layers} layers, {torch.get_num_threads()} threads.")
    print("\n| prompt | who | seconds to the first token | tokens a second | peak MiB |\n|---:|---|---:|---:|---:|")
    with tempfile.TemporaryDirectory() as folder:
        if has_llama_cpp:
            write_gguf(stock, Path(folder, "model.gguf"))
        for length in args.lengths:
            for name in models:
                show(length, name, run(name, length))
            if has_llama_cpp:
                show(length, "llama.cpp", llama_bench(Path(folder, "model.gguf"), length, not args.only_decoding))
            show(length, "limit", limit(ours, length))


if __name__ == "__main__":
    main()
