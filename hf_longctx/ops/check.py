"""Holds a backend to its op's reference in float64, on random input. `doctor` and the tests both use this."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hf_longctx.ops.add_norm.op import add_norm
from hf_longctx.ops.add_norm.reference import NormArgs
from hf_longctx.ops.backend import Backend
from hf_longctx.ops.causal_conv.op import causal_conv
from hf_longctx.ops.causal_conv.reference import ConvArgs
from hf_longctx.ops.selective_scan.op import selective_scan
from hf_longctx.ops.selective_scan.reference import ScanArgs
from hf_longctx.ops.ssd.op import ssd
from hf_longctx.ops.ssd.reference import SSDArgs

# The largest error allowed, relative to a tensor's largest value: a few roundings of the input's type.
TOLERANCE = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@dataclass
class Sampler:
    """Makes each op's arguments, with every optional one given."""

    batch: int = 2
    length: int = 70
    groups: int = 2
    width: int = 20  # per group, or per head
    size: int = 5  # of the state; for the convolution, its taps
    device: str | torch.device = "cpu"
    dtype: torch.dtype = torch.float32  # of what comes per token; parameters and states are float32
    seed: int = 0

    def __post_init__(self) -> None:
        self._random = torch.Generator().manual_seed(self.seed)
        self.channels = self.groups * self.width

    def normal(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape, generator=self._random, dtype=dtype).to(self.device)

    def tokens(self, *shape: int) -> Tensor:
        return self.normal(self.batch, self.length, *shape).to(self.dtype)

    def starts(self) -> Tensor:
        return self.normal(self.batch, self.length) > 1.8

    def selective_scan(self, number: torch.dtype = torch.float32) -> ScanArgs:
        u, delta, z = (self.tokens(self.channels) for _ in range(3))
        A, B_scale, C_scale = (self.normal(self.channels, self.size, dtype=number) for _ in range(3))
        A = A - A.real - A.real.exp()
        B, C = (self.normal(self.batch, self.length, self.groups, self.size, dtype=number) for _ in range(2))
        B, C = (B, C) if number.is_complex else (B.to(self.dtype), C.to(self.dtype))
        state = self.normal(self.batch, self.channels, self.size, dtype=number)
        D, bias = self.normal(self.channels), self.normal(self.channels) - 2
        return ScanArgs(u, delta, A, B, C, D, z, bias, B_scale, C_scale, state, self.starts(), softplus=True)

    def ssd(self) -> SSDArgs:
        heads = 2 * self.groups
        dt, A = torch.nn.functional.softplus(self.tokens(heads).float() - 3), -self.normal(heads).exp()
        B, C = (self.tokens(self.groups, self.size) for _ in range(2))
        state = self.normal(self.batch, heads, self.width, self.size)
        return SSDArgs(self.tokens(heads, self.width), dt, A, B, C, self.normal(heads), state, self.starts())

    def causal_conv(self) -> ConvArgs:
        state = self.normal(self.batch, self.size - 1, self.channels).to(self.dtype)
        lengths = torch.randint(self.length + 1, (self.batch,), generator=self._random).to(self.device)
        starts = self.starts() & (torch.arange(self.length, device=self.device) < lengths[:, None])
        weight, bias = self.normal(self.channels, self.size), self.normal(self.channels)
        return ConvArgs(self.tokens(self.channels), weight, bias, state, starts, lengths)

    def add_norm(self) -> NormArgs:
        x, residual, gate = (self.tokens(self.channels) for _ in range(3))
        weight, bias = self.normal(self.channels), self.normal(self.channels)
        return NormArgs(x, weight, bias, residual.float(), gate, groups=self.groups, center=True)


OPS: dict[str, Callable[..., tuple[Tensor, Tensor]]] = {
    op.__name__: op for op in (selective_scan, ssd, causal_conv, add_norm)
}


def errors(name: str, args: Any, backend: Backend | None = None, gradients: bool = True) -> dict[str, float]:
    """The relative error of each result and each gradient. A value that is not finite has an infinite one."""
    exact = type(args)(*(_double(a) if isinstance(a, Tensor) else a for a in args))
    wanted, found = _run(name, exact, "reference", gradients), _run(name, args, backend, gradients)
    return {key: relative_error(found[key], value) for key, value in wanted.items()}


def relative_error(found: Tensor, wanted: Tensor) -> float:
    if found.shape != wanted.shape:
        return float("inf")
    if not wanted.numel():
        return 0.0
    found, wanted = _double(found), _double(wanted)
    return float(((found - wanted).abs().max() / wanted.abs().max().clamp(min=1e-30)).nan_to_num(float("inf")))


def _double(x: Tensor) -> Tensor:
    x = x.detach().cpu()
    return x.to(torch.promote_types(x.dtype, torch.float64)) if x.is_floating_point() or x.is_complex() else x


def _run(name: str, args: Any, backend: Backend | None, gradients: bool) -> dict[str, Tensor]:
    tensors = {field: a for field, a in args._asdict().items() if isinstance(a, Tensor)}
    leaves = {
        f: a.detach().requires_grad_(gradients) for f, a in tensors.items() if a.is_floating_point() or a.is_complex()
    }
    results = dict(zip(("output", "second output"), OPS[name](args._replace(**leaves), backend)))
    if not gradients:
        return results
    random = torch.Generator().manual_seed(1)
    # Eighths are exact in every type, so that both runs are given the same gradients.
    weights = [torch.randint(-8, 9, (2, *r.shape), generator=random).to(r.device) / 8 for r in results.values()]
    given = [(torch.complex(*w) if r.is_complex() else w[0]).to(r.dtype) for w, r in zip(weights, results.values())]
    grads = torch.autograd.grad(list(results.values()), list(leaves.values()), given, materialize_grads=True)
    return results | {f"gradient of {field}": grad for field, grad in zip(leaves, grads)}
