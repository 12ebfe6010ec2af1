"""Trains a decoder, a Mamba and a hybrid of equal size on the same tokens, and writes a card that compares them.

python -m benchmarks.three_models books/ --held-out lane_katrine.txt
"""

import argparse
import json
import math
import statistics
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, DynamicCache

from benchmarks.three_models.data import read_book, train_tokenizer, write_rows
from hf_longctx import evaluation
from hf_longctx.evaluation.reports.plots import figure
from hf_longctx.training.recipe.job import run_recipe
from hf_longctx.training.recipe.settings import read_settings

RECIPES = Path(__file__).parents[2] / "examples" / "three_models"
NAMES = {"decoder": "Decoder", "mamba": "Mamba", "hybrid": "Hybrid"}
FACTORS = (1, 2, 4, 8, 16)  # of the training length
Column = dict[str, str]  # one model's entries, by the row of the table


def train(name: str, books: list[str], folder: Path, flags: list[str]) -> dict[str, float]:
    """Run a recipe, unless that is done. Returns what it took."""
    if not (record := folder / f"{name}.json").exists():
        places = {"tokenizer": folder / "tokenizer", "data": folder / "rows.jsonl", "output_dir": folder / name}
        recipe = read_settings(RECIPES / f"{name}.yaml", [*(f"--{key}={path}" for key, path in places.items()), *flags])
        length, settings = recipe.stages[0].stage.max_length, recipe.stages[0].arguments
        rows = settings.max_steps * settings.per_device_train_batch_size
        # The rows are seeded, so all three models get the same. Those of a stopped run may be for other flags.
        write_rows(books, AutoTokenizer.from_pretrained(places["tokenizer"]), rows, length, places["data"])
        start = time.process_time()
        run_recipe(recipe)
        seconds = time.process_time() - start
        record.write_text(json.dumps({"seconds": seconds, "tokens": rows * length, "length": length}))
    return json.loads(record.read_text())


def perplexity(curve: list[Any], begin: int, end: int) -> float:
    spans = [span for span in curve if begin <= span["begin"] < end]
    return math.exp(statistics.fmean([math.log(s["perplexity"]) for s in spans], [s["tokens"] for s in spans]))


def recall(reader: evaluation.Reader, ids: list[int], length: int, samples: int) -> Column:
    """Each kind of question at three lengths, after its floor, which is the score without the source."""
    lengths = [length * factor for factor in FACTORS[::2]]
    report = evaluation.measure_recall(reader, [{"input_ids": ids}], lengths=lengths, samples=samples)
    column: Column = {}
    for kind, title in (("passages", "Repeated passages"), ("prose", "Look-ups in prose")):
        column[f"{title}, without the source"] = f"{report['floors'][kind]:.0f}%" if kind in report["floors"] else "–"
        for row in report["lengths"]:
            found = row["kinds"].get(kind)
            column[f"{title}, in rows of {row['length']:,}"] = f"{found['score']:.0f}%" if found else "–"
    return column


@torch.no_grad()
def speed_and_cache(model: Any, ids: list[int]) -> Column:
    """The quickest of three runs, in CPU time."""
    reading, writing, prompt = [], [], torch.tensor([ids])
    for _ in range(3):
        cache, start = DynamicCache(), time.process_time()
        model(prompt, cache=cache, logits_to_keep=1)
        reading.append(time.process_time() - start)
        size, start = sum(t.nbytes for layer in cache.layers for t in layer.state.values()), time.process_time()
        for token in prompt[:, :64].split(1, 1):
            model(token, cache=cache)
        writing.append((time.process_time() - start) / 64)
    return {
        f"Reading {len(ids):,} tokens, tokens a second": f"{len(ids) / min(reading):,.0f}",
        f"Writing after {len(ids):,} tokens, tokens a second": f"{1 / min(writing):,.0f}",
        f"Cache after {len(ids):,} tokens, KiB": f"{size / 1024:,.0f}",
    }


def measure(reader: evaluation.Reader, ids: list[int], run: dict[str, Any], samples: int) -> tuple[Column, list[Any]]:
    """A model's column of the table, and its perplexity by position."""
    length, longest = run["length"], run["length"] * FACTORS[-1]
    stride = (len(ids) - longest) // samples
    documents = [{"input_ids": ids[i * stride :][:longest]} for i in range(samples)]
    curve = evaluation.measure_perplexity(reader, documents, length=longest, short_length=0)["curve"]
    column = {
        "Parameters": f"{reader.model.num_parameters():,}",
        "Training tokens": f"{run['tokens']:,}",
        "Training, CPU minutes": f"{run['seconds'] / 60:.1f}",
    }
    edges = [0, *(length * factor for factor in FACTORS)]
    column |= {f"Perplexity at {a:,}–{b:,}": f"{perplexity(curve, a, b):,.1f}" for a, b in pairwise(edges)}
    return column | recall(reader, ids, length, samples) | speed_and_cache(reader.model, ids[:longest]), curve


def write_card(columns: dict[str, Column], curves: dict[str, list[Any]], texts: dict[str, str], folder: Path) -> None:
    with figure(folder / "perplexity.png") as (axes,):
        for name, curve in curves.items():
            axes.semilogy([span["end"] for span in curve], [span["perplexity"] for span in curve], label=name)
        axes.axvline(curve[-1]["end"] / FACTORS[-1], color="grey", linestyle=":", label="trained length")
        axes.set(xlabel="position", ylabel="perplexity")
        axes.legend()
    lines = ["# Three models of equal size", "", f"| | {' | '.join(columns)} |", "|---|" + "---:|" * len(columns)]
    lines += [f"| {row} | {' | '.join(c[row] for c in columns.values())} |" for row in columns[NAMES["decoder"]]]
    lines += ["", "![Perplexity by position](perplexity.png)", "", "One sample of each, at a temperature of 0.7:", ""]
    lines += [f"- **{name}:** {text}" for name, text in texts.items()]
    (folder / "README.md").write_text("\n".join(lines) + "\n", encoding="utf-8")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.three_models", description=__doc__)
    parser.epilog = "Other flags, such as --max_steps, go to all three recipes. Models that are trained already stay."
    parser.add_argument("books", type=Path, help="a folder of .txt files")
    parser.add_argument("--held-out", required=True, help="the name of the one to measure on")
    parser.add_argument("--samples", type=int, default=24, help="rows for each measure")
    parser.add_argument("--output", type=Path, default=Path("runs/three-models"))
    args, flags = parser.parse_known_args(arguments)
    books = {path.name: read_book(path) for path in sorted(args.books.glob("*.txt"))}
    if args.held_out not in books or len(books) < 2:
        parser.error(f"{args.books} must hold {args.held_out} and at least one other .txt file")
    held_out, others = books.pop(args.held_out), list(books.values())
    if not (args.output / "tokenizer").exists():
        train_tokenizer(others).save_pretrained(args.output / "tokenizer")
    torch.set_num_threads(1)  # so that CPU time is the time that one core takes

    ids = AutoTokenizer.from_pretrained(args.output / "tokenizer")(held_out).input_ids
    columns, curves, texts = {}, {}, {}
    for name, title in NAMES.items():
        run = train(name, others, args.output, flags)
        reader = evaluation.Reader.load(args.output / name, device_map="cpu")
        columns[title], curves[title] = measure(reader, ids, run, args.samples)
        tokenizer = reader.encoder.tokenizer
        torch.manual_seed(0)
        prompt = tokenizer("It was late in the evening when", return_tensors="pt").input_ids
        written = reader.model.generate(prompt, max_new_tokens=60, do_sample=True, temperature=0.7)
        texts[title] = tokenizer.decode(written[0], skip_special_tokens=True)
    write_card(columns, curves, texts, args.output)
    print((args.output / "README.md").read_text(encoding="utf-8"))


if __name__ == "__main__":
    main()
