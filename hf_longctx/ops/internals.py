"""The calls of the ops into private parts of torch. tests/ops/test_internals.py has a test of each."""

import functools
import operator
import platform
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

# No public op returns attention's log-sum-exp, or checks a tensor without waiting for its device.
flash_forward = torch.ops.aten._flash_attention_forward.default
flash_backward = torch.ops.aten._flash_attention_backward.default
cpu_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
cpu_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
assert_async = torch.ops.aten._assert_async.msg


@torch.compiler.assume_constant_result
def cpu_has_bfloat16() -> bool:
    """Whether this CPU has instructions for bfloat16. Without them, its products are 3 to 30 times slower."""
    if not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        return False
    # oneDNN also counts as support what it emulates with plain AVX-512.
    return torch.backends.cpu.get_cpu_capability() != "AVX512" or torch.cpu._is_avx512_bf16_supported()


@functools.cache
def may_use_amx() -> bool:
    """Ask the system for AMX's registers, which a process has to do once. Returns whether it got them."""
    return torch.cpu._is_amx_tile_supported() and torch.cpu._init_amx()


@functools.cache
def onednn_is_quicker() -> bool:
    """Whether oneDNN beats torch's own float32 product. That is MKL's, which leaves AVX-512 unused on AMD's CPUs."""
    info = Path("/proc/cpuinfo")
    is_amd = "AuthenticAMD" in (info.read_text() if info.is_file() else platform.processor())
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return is_amd and has_avx512 and has_both and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T`, without a gradient."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


def has_hooks(module: nn.Module) -> bool:
    """Whether torch or accelerate runs other code around the module's forward pass."""
    return bool(module._forward_hooks or module._forward_pre_hooks or hasattr(module, "_hf_hook"))


def is_plain(module: Any, kind: type[nn.Module]) -> bool:
    """Whether calling the module would run the forward pass of `kind`, and nothing else."""
    for_all = nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks
    if type(module) is not kind or "forward" in module.__dict__:  # accelerate sets that
        return False
    return not (for_all or module._forward_hooks or module._forward_pre_hooks)


# A module's own parts by name. As attributes, each takes a failed look-up and a call of `__getattr__`.
own_modules = operator.attrgetter("_modules")
own_parameters = operator.attrgetter("_parameters")
