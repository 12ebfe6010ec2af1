"""Peak memory of training steps on a CPU under Linux, each in a process of its own, as Markdown tables.

peers:    4 layers of SmolLM2 with checkpointing, on documents of 1,024 tokens, beside stock and TRL
growth:   how forward and backward grow with the length, on the same layers with a small vocabulary
planner:  what `hf-longctx plan` predicts, beside what a step takes
million:  a small pure Mamba on one document of 1,048,576 tokens, in chunks
"""

import argparse
import contextlib
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import datasets
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import hf_longctx as lc
from benchmarks.shared.measure import now, peak_bytes, status_bytes
from hf_longctx.checkpoints.load import weights_of
from hf_longctx.checkpoints.stock import adopt_copy
from hf_longctx.compat import CHECKPOINTING
from hf_longctx.models.memory import cpu_checkpoints
from hf_longctx.ops.internals import cpu_has_bfloat16
from hf_longctx.planning.memory import Setup
from hf_longctx.planning.plan import plan

SMOL = "HuggingFaceTB/SmolLM2-135M"
GIB = 2**30
WHO = ["ours", "stock-class", "TRL", "stock"]


def alone(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def trainer_step(who: str, length: int, dtype: str, source: str | None = None) -> tuple[int, float]:
    """The whole process's peak, and the time of one step of its trainer. A whole `source` gets one document."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    options = {"max_steps": 1, "save_strategy": "no", "disable_tqdm": True, "use_cpu": True, "bf16": False}
    options |= {"output_dir": tempfile.mkdtemp(), "per_device_train_batch_size": 1, CHECKPOINTING: True}
    if source is None:
        config = AutoConfig.from_pretrained(SMOL, num_hidden_layers=4)
        model, shape = AutoModelForCausalLM.from_config(config, dtype=dtype), (length // 1024, 1024)
    else:
        model, shape = AutoModelForCausalLM.from_pretrained(source, dtype=dtype), (1, length)
    data = datasets.Dataset.from_dict({"input_ids": torch.randint(model.config.vocab_size, shape).tolist()})
    if who == "ours":
        model = lc.from_checkpoint(model, copy=False)
    elif who == "stock-class":  # as a family that has no form of ours
        model = adopt_copy(model, weights_of(model, copy=False))
    model(torch.zeros(1, 384, dtype=torch.long), logits_to_keep=1).logits.sum().backward()  # loads the kernels
    model.zero_grad()
    if who == "TRL":
        import trl

        args = trl.SFTConfig(**options, packing=source is None, max_length=length)
        tokenizer = AutoTokenizer.from_pretrained(source or SMOL)
        trainer = trl.SFTTrainer(model, args, train_dataset=data, processing_class=tokenizer)
    else:
        args = transformers.TrainingArguments(**options)
        trainer = transformers.Trainer(model, args, lc.PackingCollator(), lc.pack_dataset(data, length))
    trainer.remove_callback(transformers.PrinterCallback)
    start = now()
    trainer.train()
    return status_bytes("VmHWM"), now() - start


def peers(args: argparse.Namespace) -> None:
    print("| who | tokens | peak GiB | seconds | KiB per extra token |\n|---|---:|---:|---:|---:|")
    for who in args.who:
        before = None
        for length in args.lengths:
            peak, seconds = alone(trainer_step, who, length, args.dtype)
            slope = f"{(peak - before[1]) / (length - before[0]) / 1024:.1f}" if before else ""
            print(f"| {who} | {length:,} | {peak / GIB:.2f} | {seconds:.1f} | {slope} |", flush=True)
            before = length, peak


class QuickProducts(TorchDispatchMode):
    """Computes bfloat16 products in float32, a few rows at a time. A CPU without bfloat16 would take far too long."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is not torch.ops.aten.mm.default or args[0].dtype != torch.bfloat16:
            return op(*args, **kwargs or {})
        left, right = args[0], args[1].float()
        product = left.new_empty(len(left), right.shape[1])
        for rows, result in zip(left.split(256), product.split(256)):
            result.copy_(rows.float() @ right)
        return product


def passes(length: int, document: int, dtype: str) -> float:
    """The peak of forward and backward. With a large vocabulary, the head's gradient would set it in short rows."""
    config = AutoConfig.from_pretrained(SMOL, num_hidden_layers=4, vocab_size=256)
    model = lc.from_checkpoint(AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype)), copy=False)
    getattr(model.train(), f"{CHECKPOINTING}_enable")()

    def step(tokens: int) -> None:
        ids = torch.randint(256, (1, tokens))
        with contextlib.nullcontext() if dtype == "float32" or cpu_has_bfloat16() else QuickProducts():
            model(ids, labels=ids, position_ids=torch.arange(tokens)[None] % document).loss.backward()

    step(16)  # loads the kernels
    return peak_bytes(lambda: step(length), torch.device("cpu"))


def growth(args: argparse.Namespace) -> None:
    short, long = args.lengths[0], args.lengths[-1]
    low, high = (alone(passes, length, args.document, args.dtype) for length in (short, long))
    print(f"| MiB at {short:,} tokens | at {long:,} | KiB per extra token |\n|---:|---:|---:|")
    print(f"| {low / 2**20:,.0f} | {high / 2**20:,.0f} | {(high - low) / (long - short) / 1024:.1f} |")


def planned_step(family: str, length: int) -> tuple[float, int]:
    """A step with AdamW's states and gradients in place, above a process that has no model."""
    cpu_checkpoints.PIECE_TOKENS = length  # the planner assumes one document, which would take far longer to compute
    sizes = {"vocab_size": 2048, "hidden_size": 384, "intermediate_size": 1024, "num_attention_heads": 6}
    if family == "decoder":
        config = lc.LongCtxConfig(**sizes, num_hidden_layers=3, num_key_value_heads=2)
    else:
        config = lc.LongCtxHybridConfig(**sizes, mixers=["mamba1", "attention", "mamba2"], mlp_layers=[1])

    def train(*lengths: int) -> None:
        model = AutoModelForCausalLM.from_config(config).train()
        getattr(model, f"{CHECKPOINTING}_enable")()
        optimizer = torch.optim.AdamW(model.parameters())
        for tokens in lengths:
            ids = torch.randint(2048, (1, tokens))
            model(ids, labels=ids, position_ids=torch.arange(tokens)[None] % 256).loss.backward()
            optimizer.step()

    train(512)  # loads the kernels
    predicted = plan(config, length, None, Setup(4, 4, on_cpu=True))["training_bytes"]["peak"]
    return peak_bytes(lambda: train(8, length), torch.device("cpu")), predicted


def planner(_: argparse.Namespace) -> None:
    print("| model | tokens | measured MiB | planned MiB | planned ÷ measured |\n|---|---:|---:|---:|---:|")
    for family in ("decoder", "hybrid"):
        for length in (16384, 32768, 65536):
            found, predicted = alone(planned_step, family, length)
            cells = f"{found / 2**20:,.0f} | {predicted / 2**20:,.0f} | {predicted / found:.2f}"
            print(f"| {family} | {length:,} | {cells} |", flush=True)


def mamba_step(length: int) -> tuple[int, float]:
    config = lc.LongCtxHybridConfig(mixers=["mamba1", "mamba2"], hidden_size=64, vocab_size=256)
    model, ids = AutoModelForCausalLM.from_config(config).train(), torch.randint(256, (1, length))
    start = time.perf_counter()
    model(ids, labels=ids, chunk_size=8192).loss.backward()
    torch.optim.AdamW(model.parameters()).step()
    assert all(p.grad.isfinite().all() for p in model.parameters())
    return status_bytes("VmHWM"), time.perf_counter() - start


def million(_: argparse.Namespace) -> None:
    print("| tokens | the process's peak, GiB | seconds |\n|---:|---:|---:|")
    for length in (1 << 16, 1 << 20):
        peak, seconds = alone(mamba_step, length)
        print(f"| {length:,} | {peak / GIB:.2f} | {seconds:.0f} |", flush=True)


def main() -> None:
    parts = {"peers": peers, "growth": growth, "planner": planner, "million": million}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--who", nargs="+", default=WHO, choices=WHO)
    parser.add_argument("--lengths", type=int, nargs="+", default=[8192, 16384])
    parser.add_argument("--document", type=int, default=1024, help="For growth: the tokens in each document.")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float32"])
    args = parser.parse_args()
    for part in args.parts:
        parts[part](args)


if __name__ == "__main__":
    main()
