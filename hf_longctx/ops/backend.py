"""Which implementation an op gets, and why."""

import functools
import importlib
import re
from importlib.util import find_spec
from types import ModuleType
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

Backend = Literal["triton", "fla", "cpu", "torch", "reference"]

WITHOUT_TRITON = ("delta_rule",)  # it takes flash-linear-attention's kernels
_HAS_TRITON = find_spec("triton") is not None
_HAS_FLA = find_spec("fla") is not None


class Choice(NamedTuple):
    backend: Backend
    reason: str


def choose(device: torch.device, dtype: torch.dtype, op: str = "") -> Choice:
    if dtype == torch.float64:
        return Choice("torch", "the kernels compute in float32 and the input is float64")
    if device.type == "cpu":
        return Choice("cpu", "the input is on the CPU")
    if device.type != "cuda":
        return Choice("torch", f"there are no kernels for {device.type} devices")
    if torch.version.hip:
        return Choice("torch", "the Triton kernels are for NVIDIA GPUs")
    if not _HAS_TRITON:
        return Choice("torch", "Triton is not installed")
    generation = torch.cuda.get_device_capability(device)[0]
    if generation < 7:
        return Choice("torch", "Triton needs a card of sm_70 or later")
    if generation < 8 and op == "ssd":
        return Choice("torch", "before sm_80, Triton cannot use the tensor cores that SSD needs")
    if op in WITHOUT_TRITON:
        return _choose_fla(generation, dtype)
    return Choice("triton", "the input is on a CUDA device")


def _choose_fla(generation: int, dtype: torch.dtype) -> Choice:
    if not _HAS_FLA:
        return Choice("torch", "on a GPU, the gated delta rule needs the fla extra")
    if dtype != torch.bfloat16 or generation < 8:  # it would round float32 to TF32
        return Choice("torch", "flash-linear-attention is taken only for bfloat16, from sm_80 on")
    if generation == 9 and _triton_version() < [3, 7, 1]:
        return Choice("torch", "on Hopper, flash-linear-attention needs Triton 3.7.1 or later")
    return Choice("fla", "the input is bfloat16 on a CUDA device")


@torch.compiler.assume_constant_result
def _triton_version() -> list[int]:
    return [int(number) for number in re.findall(r"\d+", importlib.import_module("triton").__version__)]


def is_cpu_step(x: Tensor, weight: Tensor) -> bool:
    """Whether the CPU's decoding kernels take x, (batch, length, width): one token a row, with no gradient."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or x.shape[1] != 1 or type(x) is not Tensor:
        return False
    is_plain = type(weight) is nn.Parameter or type(weight) is Tensor
    return is_plain and weight.is_cpu and weight.dtype != torch.float64 and x.dtype != torch.float64


@functools.cache
def step_kernels() -> ModuleType:
    """The module of those kernels. It imports numba, so it loads on first use."""
    return importlib.import_module("hf_longctx.ops.cpu.decode")
