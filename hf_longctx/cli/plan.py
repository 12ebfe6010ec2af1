"""`hf-longctx plan`."""

from typing import Annotated, Literal, NotRequired

import typer

from hf_longctx.checkpoints.quantised import stored_bits
from hf_longctx.cli.advice import Answer, answer, show_answer
from hf_longctx.cli.common import JsonFlag, length_option, print_table, report, short
from hf_longctx.messages import InputError
from hf_longctx.planning import plan as planning
from hf_longctx.planning.devices import GPUS, gpu_named, this_cpu
from hf_longctx.planning.memory import Setup
from hf_longctx.planning.steps import PRESET, load_config

_ITEMSIZES = {"mixed": (2, 4), "bfloat16": (2, 2), "float32": (4, 4)}
_TOKENS = 100 << 20


class Report(planning.Report):
    answer: NotRequired[Answer]


def plan(
    model: Annotated[str, typer.Argument(help=f"A Hub id, a folder with a config, or {PRESET}.", show_default=False)],
    length: Annotated[int, length_option("Tokens in a row.")],
    gpu: Annotated[str | None, typer.Option(help=f"Say what to run on it: {', '.join(GPUS)}.")] = None,
    cpu: Annotated[bool, typer.Option("--cpu", help="Say what to run on this machine's CPU.")] = False,
    devices: Annotated[int, typer.Option(min=1, max=1 << 16, help="That train together.")] = 1,
    tokens: Annotated[int | None, length_option("To fine-tune on. Default: 100m.")] = None,
    details: Annotated[bool, typer.Option("--details", help="With --gpu or --cpu, add the tables.")] = False,
    source_length: Annotated[int | None, length_option("An encoder-decoder's. Default: --length.")] = None,
    memory: Annotated[str | None, typer.Option(help="Of one device, such as 80GB: find the longest row.")] = None,
    precision: Annotated[
        Literal["mixed", "bfloat16", "float32"] | None,
        typer.Option(help="mixed has float32 weights. Default: mixed, or float32 with --cpu."),
    ] = None,
    lora_rank: Annotated[int, typer.Option(min=0, help="0 trains every weight.")] = 0,
    load_in_4bit: Annotated[bool, typer.Option("--load-in-4bit", help="Train LoRA on weights in 4 bits.")] = False,
    checkpointing: bool = True,
    as_json: JsonFlag = False,
) -> None:
    """Say what to run and what it will take, or show a model's shapes, FLOPs and memory. Only a config is read."""
    if length > planning.LONGEST:
        raise InputError(f"length must be at most {planning.LONGEST:,}, not {length:,}.")
    if load_in_4bit and (not lora_rank or (devices > 1 and not (gpu or cpu))):
        raise InputError("--load-in-4bit needs a --lora-rank, and one device: quantised weights cannot be sharded.")
    if gpu and (cpu or precision == "float32"):
        raise InputError("--gpu plans for bfloat16 on that card, so it goes with neither --cpu nor float32.")
    config = load_config(model)
    if (gpu and config.is_encoder_decoder) or (tokens and not (gpu or cpu)):
        raise InputError("Only a decoder is trained, so --gpu needs one. --tokens needs --gpu or --cpu.")

    bits = stored_bits(config) or (4 if load_in_4bit else None)
    itemsize, weights = _ITEMSIZES[precision or ("float32" if cpu else "mixed")]
    weights = itemsize if lora_rank else weights
    setup = Setup(itemsize, weights, lora_rank, checkpointing, shards=1 if bits else devices, on_cpu=cpu, bits=bits)
    limit = planning.parse_bytes(memory) if memory else None

    def work() -> Report:
        found: Report = {**planning.plan(config, length, source_length, setup, limit)}
        if (gpu or cpu) and not config.is_encoder_decoder:
            device = gpu_named(gpu) if gpu else this_cpu(devices)
            device = device._replace(memory=limit or device.memory)
            found["answer"] = answer(model, config, length, tokens or _TOKENS, setup, device, devices)
        return found

    def show(found: Report) -> None:
        if "answer" in found:
            show_answer(found["answer"])
        if details or "answer" not in found:
            _show(found)

    report(work, show, as_json)


def _show(result: planning.Report) -> None:
    needed, cache = short(result["training_bytes"]["peak"], "B"), short(sum(result["cache_bytes"].values()), "B")
    print(f"At {result['length']:,} tokens, training needs about {needed} on each device, and the cache {cache}.")
    if "fits" in result:
        longest = max(way["length"] for way in result["fits"])
        print(f"The longest row that fits has {longest:,} tokens." if longest else "No row fits in that memory.")
    print()
    _show_memory(result)
    _show_arithmetic(result)


def _show_memory(result: planning.Report) -> None:
    parts = [[part, short(size, "B")] for part, size in result["training_bytes"].items()]
    print_table("Training memory per device", ["predicted", "size"], parts)
    if "fits" in result:
        ways = [
            [
                ", ".join(f"{key}: {value}".lower() for key, value in way["settings"].items()) or "none",
                f"{way['length']:,}" if way["length"] else "no row fits",
                short(way["host_bytes"], "B"),
            ]
            for way in result["fits"]
        ]
        print_table("Longest row that fits", ["further settings", "tokens", "host memory per device"], ways)


def _show_arithmetic(result: planning.Report) -> None:
    total = result["forward_flops"]
    steps = [
        [s["name"], str(s["count"]), "×".join(map(str, s["shape"])), short(s["parameters"]), short(s["flops"])]
        for s in result["steps"]
    ]
    print_table("One forward pass", ["step", "times", "output", "parameters", "FLOPs"], steps)
    terms = [[term, short(flops), f"{flops / total:.1%}"] for term, flops in result["terms"].items()]
    print_table("By term", ["term", "FLOPs", "share"], terms)
    print(f"{result['parameters']:,} parameters, and {short(total, 'FLOP')} with attention counted in full.")
    print(f"Skipping masked scores saves {short(result['causal_saving_flops'], 'FLOP')}.")
    print(f"The largest term: {result['dominant_term']}.")
    if crossover := result["attention_dominates_from"]:
        print(f"Self-attention scores are the largest from {crossover:,} tokens.")
    cached, uncached = (short(flops, "FLOP") for flops in result["decoding_flops"].values())
    print(f"Decoding {result['length']:,} tokens takes {cached} with the cache, and {uncached} without.")
    keys, state = (short(size, "B") for size in result["cache_bytes"].values())
    print(f"Keys and values in the cache: {keys}. Recurrent state: {state}.")
