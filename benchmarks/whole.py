"""Writes the manual's table: a whole pretrained Llama on one long document on a CPU, beside its peers.

Stock transformers reads, answers and trains, TRL trains, and llama.cpp reads and answers. A step of training is a
trainer's, with gradient checkpointing. Each measurement has a process of its own.
"""

import argparse
import tempfile
from importlib.util import find_spec
from pathlib import Path

import torch
import transformers
from transformers import AutoModelForCausalLM

import hf_longctx as lc
from benchmarks import answering
from benchmarks.memory import GIB, SMOL, alone, trainer_step

NAMES = {"ours": "Ours", "stock": "Stock", "TRL": "TRL", "llama.cpp": "llama.cpp"}


def reading(who: str, length: int, dtype: str, source: str) -> answering.Result:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
    if who == "llama.cpp":
        with tempfile.TemporaryDirectory() as folder:
            answering.write_gguf(model, Path(folder, "model.gguf"))
            return answering.llama_bench(Path(folder, "model.gguf"), length, reads=True)
    model = lc.from_checkpoint(model, copy=False) if who == "ours" else model
    answering.answer(model, 512, {})  # this compiles the kernels
    return answering.answer(model, length, {})


def row(who: str, length: int, dtype: str, source: str) -> str:
    cells = [NAMES[who], "", "", "", ""]
    if who != "TRL":
        result = alone(reading, who, length, dtype, source)
        cells[1:3] = f"{result.first:,.1f}", f"{1 / result.token:,.1f}"
    if who != "llama.cpp":
        peak, seconds = alone(trainer_step, who, length, dtype, source)
        cells[3:5] = f"{seconds:,.0f}", f"{peak / GIB:.1f}"
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.whole", description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--length", type=int, default=8192)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="bfloat16")
    parser.add_argument("--who", nargs="+", choices=NAMES, default=list(NAMES))
    args = parser.parse_args()
    is_missing = {"TRL": not find_spec("trl"), "llama.cpp": "llama.cpp" in args.who and not answering.finds_llama_cpp()}
    print(f"{args.model}, {args.length:,} tokens, {args.dtype}, {torch.get_num_threads()} threads.\n")
    print("| | Reading, s | Tokens a second | Step, s | Its peak, GiB |\n|---|---:|---:|---:|---:|", flush=True)
    for who in args.who:
        if not is_missing.get(who):
            print(row(who, args.length, args.dtype, args.model), flush=True)


if __name__ == "__main__":
    main()
