"""Compiles every Triton kernel for a GPU that need not be there, and prints what each uses as JSON lines.

    python -m tests.ops.gpu.compile_for_gpu 90

The ops are called as a model calls them, on CPU tensors, and each launch stops after compiling.
"""

import json
import re
import subprocess
import sys
import tempfile
from importlib import import_module
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from hf_longctx.ops.backend import WITHOUT_TRITON
from hf_longctx.ops.check import OPS, REAL_SIZES, Sampler
from hf_longctx.ops.gpu import softmax


def pretend(architecture):
    target = GPUTarget("cuda", architecture, 32)
    driver = SimpleNamespace(get_current_device=int, get_current_stream=int, get_current_target=lambda: target)
    triton.runtime.driver.set_active(driver)


def run_op(name, args):
    kernels = import_module(f"hf_longctx.ops.{name}.triton")
    outputs = kernels.forward(args)
    if args[0].shape[1] > 1:
        kernels.backward(args, *outputs)


def run_loss(_, dtype):
    logits, index = torch.empty(1, REAL_SIZES["loss"]["size"], dtype=dtype), torch.zeros(1, dtype=torch.long)
    for kernel in (softmax.read_logits, softmax.into_gradient):
        kernel(logits, index, index, *torch.empty(2, 4))


def sample(name, dtype, length=600, **sizes):
    args = getattr(Sampler(batch=1, length=length, dtype=dtype, **(REAL_SIZES[name] | sizes)), name)()
    return args._replace(B_scale=None, C_scale=None) if name == "selective_scan" else args


def cases(architecture):
    """The cards before sm_90 compile the same source, so one type is enough for them."""
    half = torch.bfloat16 if architecture >= 80 else torch.float16
    names = [name for name in OPS if name not in WITHOUT_TRITON]
    for name in names:
        if name != "ssd" or architecture >= 80:
            yield name, "half", run_op, sample(name, half)
    yield "loss", "half", run_loss, half
    if architecture >= 90:
        yield "ssd", "half", run_op, sample("ssd", half, length=1)
        yield "ssd", "half, one document", run_op, sample("ssd", half)._replace(state=None, starts=None)
        yield "ssd", "half, state of 256", run_op, sample("ssd", half, size=256)
        yield "ssd", "float32, state of 256", run_op, sample("ssd", torch.float32, size=256)
        yield "selective_scan", "complex", run_op, Sampler(length=200).selective_scan(torch.complex64)
        for name in names:
            args = getattr(Sampler(dtype=torch.float16), name)()
            yield name, "odd sizes, no options", run_op, args._replace(**args._field_defaults)


def usage(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        tools = triton.knobs.nvidia
        resources = subprocess.check_output([tools.cuobjdump.path, "--dump-resource-usage", file.name], text=True)
        code = subprocess.check_output([tools.nvdisasm.path, "--print-code", file.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", resources).groups())
    atomic = bool(re.search(r"\b(atom|red)\.", compiled.asm["ptx"]))
    found = {"registers": registers, "spilled": stack, "shared": compiled.metadata.shared, "atomic": atomic}
    return found | {"races": has_a_race(compiled.asm["ttgir"])} | count_instructions(code)


def has_a_race(ir):
    """Whether a product on Hopper is left running on an operand that has one buffer, which the loop then refills."""
    single = set(re.findall(r"(%\w+) = ttg.memdesc_index \S+ : !ttg.memdesc<1x", ir))
    single |= {view for view, whole in re.findall(r"(%\w+) = ttg.memdesc_trans (%\w+)", ir) if whole in single}
    running = re.findall(r"ttng.warp_group_dot_wait (.*) {pendings = [1-9]", ir)
    return any(single.intersection(operands.split(", ")) for operands in running)


def count_instructions(code):
    """In all, and in the longest loop: from a label to a branch back to it."""
    count, labels, loops = 0, {}, [0]
    for line in code.splitlines():
        if label := re.match(r"(\.L_x_\d+):", line):
            labels[label[1]] = count
        elif re.match(r"\s+/\*[0-9a-f]+\*/", line):
            count += 1
            if (branch := re.search(r"BRA.*(\.L_x_\d+)", line)) and branch[1] in labels:
                loops.append(count - labels[branch[1]])
    return {"instructions": count, "in_loop": max(loops)}


def main(architecture):
    pretend(architecture)
    run, built = triton.JITFunction.run, []
    triton.JITFunction.run = lambda self, *args, warmup, **kwargs: built.append(run(self, *args, warmup=True, **kwargs))
    for name, case, call, args in cases(architecture):
        call(name, args)
        for compiled in built:
            print(json.dumps({"op": name, "case": case, "kernel": compiled.name, **usage(compiled)}), flush=True)
        built.clear()


if __name__ == "__main__":
    main(int(sys.argv[1]))
