"""Which implementation an op gets, and why."""

import functools
import importlib
from importlib.util import find_spec
from types import ModuleType
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

Backend = Literal["triton", "cpu", "torch", "reference"]

WITHOUT_TRITON = ("delta_rule",)
_HAS_TRITON = find_spec("triton") is not None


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
    if op in WITHOUT_TRITON:
        return Choice("torch", "the gated delta rule has a kernel for CPUs only")
    if torch.version.hip:
        return Choice("torch", "the Triton kernels are for NVIDIA GPUs")
    if not _HAS_TRITON:
        return Choice("torch", "Triton is not installed")
    generation = torch.cuda.get_device_capability(device)[0]
    if generation < 7:
        return Choice("torch", "Triton needs a card of sm_70 or later")
    if generation < 8 and op == "ssd":
        return Choice("torch", "before sm_80, Triton cannot use the tensor cores that SSD needs")
    return Choice("triton", "the input is on a CUDA device")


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
