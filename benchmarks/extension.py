"""Perplexity by position under each way of extending a model, without training, as a Markdown table.

python -m benchmarks.extension BOOK.txt [--methods yarn abf] [--also FOLDER ...]
"""

import argparse
from pathlib import Path

from transformers import AutoTokenizer

import hf_longctx as lc
from hf_longctx.data.reading.read import read_text
from hf_longctx.inference.losses import position_losses
from hf_longctx.models.extension import METHODS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("book", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--length", type=int, default=16384)
    parser.add_argument("--skip", type=int, default=8000, help="characters of front matter")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--methods", nargs="*", default=["unchanged", *METHODS])
    parser.add_argument("--also", nargs="*", default=[], help="saved models, measured as they are")
    args = parser.parse_args()

    text = read_text(args.book)[args.skip :]
    document = {"input_ids": AutoTokenizer.from_pretrained(args.model)(text, verbose=False).input_ids[: args.length]}
    quarters = [(args.length * i // 4, args.length * (i + 1) // 4) for i in range(4)]
    print("| | " + " | ".join(f"{begin:,}–{end:,}" for begin, end in quarters) + " | all |\n" + "|---" * 6 + "|")
    for name in args.methods + args.also:
        model = lc.from_checkpoint(name if name in args.also else args.model, dtype=args.dtype, device_map="auto")
        if name in METHODS:
            lc.extend_context(model, args.length, name)
        losses = position_losses(model, [document])
        cells = [f"{losses.perplexity(*span):.2f}" for span in [*quarters, (0, args.length)]]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
