"""What large models and long preference pairs take on a CPU under Linux, as Markdown tables.

sharded:  each rank's peak while a recipe loads and saves a model of 1 GB on four ranks
qlora:    the peak of a recipe that trains SmolLM2 in 4 bits, beside what `hf-longctx plan` predicts
dpo:      a step on a prompt of 8,192 tokens with answers of 256, on 4 layers of SmolLM2, beside TRL
"""

import argparse
import copy
import json
import os
import socket
import sys
import tempfile
import time
from pathlib import Path

import datasets
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import hf_longctx as lc
from benchmarks.memory import GIB, SMOL, alone
from benchmarks.shared.measure import peak_bytes, status_bytes
from hf_longctx.checkpoints import files
from hf_longctx.compat import CHECKPOINTING
from hf_longctx.planning.memory import Setup
from hf_longctx.planning.plan import plan
from hf_longctx.planning.steps import load_config
from hf_longctx.training.engine.phases import train_in_memory
from hf_longctx.training.recipe import job
from hf_longctx.training.recipe.settings import read_settings
from hf_longctx.training.stages.base import run as stage_run

MIB, RANKS, CPU = 2**20, 4, torch.device("cpu")
LICENSE = Path(__file__).parent.parent / "LICENSE"


def run(flags: str) -> None:
    """Run a recipe of one step on the licence's text."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    common = f"--data {LICENSE} --use_cpu --max_steps 1 --save_strategy no --eval_documents 0 --disable_tqdm true"
    sys.stdout = sys.stderr  # Trainer logs there
    job.run_recipe(read_settings(None, f"{common} {flags}".split()))
    sys.stdout = sys.__stdout__


def sharded_rank(rank: int, port: int, flags: str, folder: str) -> None:
    """Take the peaks of a recipe before its first step and after its last, above its size with kernels and no model."""
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(RANKS), "LOCAL_WORLD_SIZE": str(RANKS)}
    marks, seed, train, save = {}, stage_run.set_seed, lc.LongCtxTrainer.train, stage_run.save_trained

    def before_loading(*args: object) -> None:
        tiny = lc.LongCtxForCausalLM(
            lc.LongCtxConfig(vocab_size=8, hidden_size=96, intermediate_size=8, num_hidden_layers=1)
        )
        tiny(ids := torch.zeros(1, 8, dtype=torch.long), labels=ids).loss.backward()  # loads the kernels
        Path("/proc/self/clear_refs").write_text("5")
        marks["idle"] = status_bytes("VmRSS")
        seed(*args)

    def training(*args: object, **kwargs: object) -> object:
        marks["loading"] = status_bytes("VmHWM")
        return train(*args, **kwargs)

    def saving(*args: object) -> object:
        Path("/proc/self/clear_refs").write_text("5")
        saved = save(*args)
        marks["saving"] = status_bytes("VmHWM")
        return saved

    stage_run.set_seed, lc.LongCtxTrainer.train, stage_run.save_trained = before_loading, training, saving
    run(flags)
    Path(folder, f"{rank}.json").write_text(json.dumps([marks[name] - marks["idle"] for name in ("loading", "saving")]))


def sharded() -> None:
    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 20, "num_attention_heads": 16}
    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as free:
        port, tokenizer = free.getsockname()[1], AutoTokenizer.from_pretrained(SMOL)
        free.close()
        tokenizer = tokenizer.train_new_from_iterator([LICENSE.read_text()], 1024)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **sizes, vocab_size=1024))
        size = 4 * model.num_parameters()
        for part in (model, tokenizer):
            part.save_pretrained(f"{folder}/model")
        del model, part

        flags = f"--model {folder}/model --row_length 16 --optim sgd --learning_rate 1 --max_grad_norm 0"
        context = {"start_method": "forkserver", "nprocs": RANKS}
        torch.multiprocessing.set_forkserver_preload(["benchmarks.large"])
        torch.multiprocessing.start_processes(
            sharded_rank, (port, f"{flags} --fsdp --output_dir {folder}/four", folder), **context
        )
        run(f"{flags} --per_device_train_batch_size {RANKS} --output_dir {folder}/one")

        print(f"| rank | loading, MiB | saving, MiB | the larger ÷ {size / MIB:,.0f} MiB |\n|---:|---:|---:|---:|")
        for rank in range(RANKS):
            peaks = json.loads(Path(folder, f"{rank}.json").read_text())
            print(f"| {rank} | {peaks[0] / MIB:,.0f} | {peaks[1] / MIB:,.0f} | {max(peaks) / size:.2f} |")
        start, one, four = (files.read_weights(f"{folder}/{name}", {}) for name in ("model", "one", "four"))
        errors = [(four[name] - one[name]).abs().max() for name in one]
        update = (one["lm_head.weight"] - start["lm_head.weight"]).abs().max()
        print(f"\nThe weights differ from one process's by at most {max(errors) / update:.1e} of the head's update.")


def qlora_run(length: int) -> tuple[float, int]:
    """A whole recipe, from loading to merging, above a process that has its libraries, its kernels and no model."""
    with tempfile.TemporaryDirectory() as folder:
        config = AutoConfig.from_pretrained(
            SMOL,
            hidden_size=64,
            intermediate_size=64,
            num_hidden_layers=1,
            num_attention_heads=1,
            num_key_value_heads=1,
        )
        AutoModelForCausalLM.from_config(config).save_pretrained(f"{folder}/tiny")
        flags = f"--model {folder}/tiny --tokenizer {SMOL} --load_in_4bit --lora_rank 8 --row_length 16"
        run(f"{flags} --output_dir {folder}/out")
    predicted = plan(load_config(SMOL), length, None, Setup(4, 4, 8, on_cpu=True, bits=4))["training_bytes"]["peak"]
    with tempfile.TemporaryDirectory() as folder:
        flags = f"--model {SMOL} --load_in_4bit --lora_rank 8 --row_length {length} --output_dir {folder}"
        return peak_bytes(lambda: run(f"{flags} --train_sampling_strategy sequential"), CPU), predicted


def qlora() -> None:
    found, predicted = alone(qlora_run, 1024)
    print("| tokens | measured MiB | planned MiB | planned ÷ measured |\n|---:|---:|---:|---:|")
    print(f"| 1,024 | {found / MIB:,.0f} | {predicted / MIB:,.0f} | {predicted / found:.2f} |")


def dpo_step(who: str) -> tuple[int, float, float]:
    """The whole process's peak, and the times of scoring the reference and taking the step."""
    import trl

    from hf_longctx.training.engine.pairs import dpo_phase

    class Tokenised(trl.DPOTrainer):
        def _prepare_dataset(self, dataset: datasets.Dataset, *_: object) -> datasets.Dataset:
            return dataset

    transformers.logging.set_verbosity_error()
    lengths, tokenizer = {"prompt": 8192, "chosen": 256, "rejected": 256}, AutoTokenizer.from_pretrained(SMOL)
    pairs = datasets.Dataset.from_list(
        [{f"{part}_ids": torch.randint(49152, (n,)).tolist() for part, n in lengths.items()}]
    )
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(SMOL, num_hidden_layers=4), dtype=torch.float32)
    options = {"max_steps": 1, "save_strategy": "no", "disable_tqdm": True, "use_cpu": True, "bf16": False}
    with tempfile.TemporaryDirectory() as folder:
        options |= {"per_device_train_batch_size": 1, CHECKPOINTING: True}
        if who == "ours":
            model = lc.from_checkpoint(model, copy=False)
            model(torch.zeros(1, 8, dtype=torch.long)).logits.sum().backward()  # loads the kernels
            model.zero_grad()
        start, busy = time.perf_counter(), time.process_time()
        if who == "ours":
            train_in_memory(model, [dpo_phase(model, pairs)], **options)
        else:
            args = trl.DPOConfig(folder, **options, max_length=None)
            trainer = Tokenised(model, copy.deepcopy(model), args, train_dataset=pairs, processing_class=tokenizer)
            trainer.remove_callback(transformers.PrinterCallback)
            trainer.train()
    return status_bytes("VmHWM"), time.perf_counter() - start, time.process_time() - busy


def dpo() -> None:
    print("| who | peak GiB | seconds | CPU seconds |\n|---|---:|---:|---:|")
    for who in ("ours", "TRL"):
        peak, seconds, busy = alone(dpo_step, who)
        print(f"| {who} | {peak / GIB:.2f} | {seconds:.0f} | {busy:.0f} |", flush=True)


def main() -> None:
    parts = {"sharded": sharded, "qlora": qlora, "dpo": dpo}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    for part in parser.parse_args().parts:
        parts[part]()


if __name__ == "__main__":
    main()
