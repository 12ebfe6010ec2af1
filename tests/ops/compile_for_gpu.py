"""Compiles every Triton kernel for a GPU that need not be there, and prints what each uses as JSON lines.

    python -m tests.ops.compile_for_gpu 90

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

from hf_longctx.ops.check import Sampler

# The sizes of a 130M-parameter model.
SIZES = {
    "selective_scan": {"width": 1536, "size": 16},
    "ssd": {"width": 64, "size": 128},
    "causal_conv": {"width": 1792, "size": 4},
    "add_norm": {"width": 1536},
}


def cases():
    for name, sizes in SIZES.items():
        for dtype in (torch.bfloat16, torch.float32):
            for length in (1024, 1):
                args = getattr(Sampler(batch=1, groups=1, length=length, dtype=dtype, **sizes), name)()
                if name == "selective_scan":
                    args = args._replace(B_scale=None, C_scale=None, save=length > 1)
                yield name, str(dtype).removeprefix("torch."), args
        args = getattr(Sampler(dtype=torch.float16), name)()
        yield name, "odd sizes, no options", args._replace(**args._field_defaults)
    yield "ssd", "largest state", Sampler(width=64, size=256, dtype=torch.bfloat16).ssd()
    yield "selective_scan", "complex", Sampler().selective_scan(torch.complex64)


def usage(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        text = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name], text=True
        )
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", text).groups())
    atomic = bool(re.search(r"\b(atom|red)\.", compiled.asm["ptx"]))
    return {"registers": registers, "spilled": stack, "shared": compiled.metadata.shared, "atomic": atomic}


def main(architecture):
    target = GPUTarget("cuda", architecture, 32)
    driver = SimpleNamespace(get_current_device=int, get_current_stream=int, get_current_target=lambda: target)
    triton.runtime.driver.set_active(driver)
    run, built = triton.JITFunction.run, []
    triton.JITFunction.run = lambda self, *args, warmup, **kwargs: built.append(run(self, *args, warmup=True, **kwargs))
    for name, case, args in cases():
        kernels = import_module(f"hf_longctx.ops.{name}.triton")
        outputs = kernels.forward(args)
        if args[0].shape[1] > 1:
            kernels.backward(args, *outputs)
        for compiled in built:
            print(json.dumps({"op": name, "case": case, "kernel": compiled.name, **usage(compiled)}), flush=True)
        built.clear()


if __name__ == "__main__":
    main(int(sys.argv[1]))
