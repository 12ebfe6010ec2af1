"""The answer of `hf-longctx plan`: which commands to run on some devices, and what each will take."""

import shlex
from typing import TypedDict

from transformers import PreTrainedConfig

from hf_longctx.checkpoints.quantised import stored_bits
from hf_longctx.cli.common import short
from hf_longctx.messages import InputError
from hf_longctx.planning.advice import Advice, simplest, tuning_cost, ways_to_tune, ways_when_frozen
from hf_longctx.planning.cost import Cost
from hf_longctx.planning.devices import OF_PUBLISHED, Device
from hf_longctx.planning.memory import Setup
from hf_longctx.planning.steps import skeleton

_ON_A_MACHINE = 8  # GPUs
_RECALLED = "runs/recall"


class Job(Advice):
    title: str
    command: str


class Answer(TypedDict):
    device: str
    devices: int
    memory_bytes: int  # of each device
    jobs: dict[str, Job]
    without_recall: str | None  # why the model takes none


def answer(
    name: str, config: PreTrainedConfig, length: int, tokens: int, setup: Setup, device: Device, devices: int
) -> Answer:
    """Plan recall training, if the model takes it, and fine-tuning on `tokens` after that."""
    model, jobs, cause = skeleton(config), dict[str, Job](), None
    try:
        cost = _recall_cost(config, length, setup, devices)
    except InputError as error:
        cause = str(error)
    else:
        recall = simplest(model, cost, ways_when_frozen(setup, devices), device, devices)
        keys = {"model": name, "objective": "recall", "max_length": length, **recall["settings"]}
        jobs["recall"] = {**recall, "title": "Recall training", "command": _command(keys, _RECALLED, devices)}
        name = _RECALLED
    tuning = simplest(
        model, tuning_cost(length, tokens, devices), ways_to_tune(config, setup, devices), device, devices
    )
    keys = {"model": name, "max_length": length, "max_steps": tuning["steps"], **tuning["settings"]}
    title = f"Fine-tuning on {short(tokens)} tokens"
    jobs["fine_tuning"] = {**tuning, "title": title, "command": _command(keys, "runs/tuned", devices)}
    return {
        "device": device.name,
        "devices": devices,
        "memory_bytes": device.memory,
        "jobs": jobs,
        "without_recall": cause,
    }


def _recall_cost(config: PreTrainedConfig, length: int, setup: Setup, devices: int) -> Cost:
    # These import the trainer, which the planner's tables should not wait for.
    from hf_longctx.training.recall.cost import recall_cost
    from hf_longctx.training.recall.extension import recall_extensions
    from hf_longctx.training.recall.train import STEPS

    if stored_bits(config):
        raise InputError("Recall training needs plain weights, and these are stored quantised.")
    return recall_cost(config, len(recall_extensions(config, length, None, None)), STEPS, setup.on_cpu, STEPS, devices)


def _command(keys: dict[str, object], output: str, devices: int) -> str:
    words = ["train"]
    for key, value in (keys | {"data": "DATA", "output_dir": output}).items():
        words += [f"--{key}"] if value is True else [f"--{key}", "false" if value is False else str(value)]
    if devices == 1:
        return f"hf-longctx {shlex.join(words)}"
    on_each = max(count for count in range(1, _ON_A_MACHINE + 1) if devices % count == 0)
    machines = f"--nnodes {devices // on_each} --node_rank RANK --master_addr FIRST_MACHINE " * (devices > on_each)
    return f"torchrun {machines}--nproc_per_node {on_each} -m hf_longctx {shlex.join(words)}"


def show_answer(found: Answer) -> None:
    if cause := found["without_recall"]:
        print(f"{cause}\n")
    for job in found["jobs"].values():
        needed, present = short(job["device_bytes"], "B"), short(found["memory_bytes"], "B")
        if not job["fits"]:
            print(f"{job['title']} does not fit: at the least it needs {needed} of each device's {present},")
            print("and a tenth must stay free. Use more devices or a shorter length.\n")
            continue
        settings = ", ".join(f"{key}: {value}".lower() for key, value in job["settings"].items())
        print(f"{job['title']} takes about {_hours(job['hours'])} on {found['devices']} × {found['device']}.")
        print(f"  Settings: {settings or 'the defaults'}")
        print(f"  Memory:   {needed} of {present} on each device, and {short(job['host_bytes'], 'B')} on the host")
        print(f"  {job['command']}\n")
    rate = (
        "this CPU's measured rate" if found["device"] == "CPU" else f"{OF_PUBLISHED:.0%} of the card's published rate"
    )
    print(f"These are predictions, from FLOPs and {rate}. They leave out loading, saving and the verdict.")


def _hours(hours: float) -> str:
    if hours < 1 / 30:
        return f"{3600 * hours:.0f} seconds"
    if hours < 1:
        return f"{60 * hours:.2g} minutes"
    return f"{hours:.1f} hours" if hours < 100 else f"{hours:,.0f} hours"
