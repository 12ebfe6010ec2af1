"""Holds a backend to its op's reference in float64, on random input, for `doctor`, the benchmarks and the tests."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hf_longctx.ops.add_norm.op import add_norm
from hf_longctx.ops.add_norm.reference import NormArgs
from hf_longctx.ops.attention.op import attention
from hf_longctx.ops.attention.reference import Pattern
from hf_longctx.ops.attention.reference import reference as attention_reference
from hf_longctx.ops.backend import Backend
from hf_longctx.ops.causal_conv.op import causal_conv
from hf_longctx.ops.causal_conv.reference import ConvArgs
from hf_longctx.ops.delta_rule.op import delta_rule
from hf_longctx.ops.delta_rule.reference import DeltaArgs
from hf_longctx.ops.logprobs import IGNORE, token_logprobs
from hf_longctx.ops.selective_scan.op import selective_scan
from hf_longctx.ops.selective_scan.reference import ScanArgs
from hf_longctx.ops.ssd.op import ssd
from hf_longctx.ops.ssd.reference import SSDArgs
from hf_longctx.segments import Segments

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
    heads: int = 2  # of SSD, the delta rule and attention's queries, per group

    def __post_init__(self) -> None:
        self._random = torch.Generator().manual_seed(self.seed)
        self.channels = self.groups * self.width

    def normal(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape, generator=self._random, dtype=dtype).to(self.device)

    def tokens(self, *shape: int) -> Tensor:
        return self.normal(self.batch, self.length, *shape).to(self.dtype)

    def starts(self) -> Tensor:
        return self.normal(self.batch, self.length) > 1.8

    def integers(self, end: int) -> Tensor:
        return torch.randint(end, (self.batch, self.length), generator=self._random).to(self.device)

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
        heads = self.heads * self.groups
        dt, A = F.softplus(self.tokens(heads).float() - 3), -self.normal(heads).exp()
        B, C = (self.tokens(self.groups, self.size) for _ in range(2))
        state = self.normal(self.batch, heads, self.width, self.size)
        return SSDArgs(self.tokens(heads, self.width), dt, A, B, C, self.normal(heads), state, self.starts())

    def delta_rule(self) -> DeltaArgs:
        heads = self.heads * self.groups
        q, k = (self.tokens(self.groups, self.size) for _ in range(2))
        g, beta = -F.softplus(self.tokens(heads).float() - 3), self.tokens(heads).sigmoid()
        state = self.normal(self.batch, heads, self.size, self.width)
        return DeltaArgs(self.tokens(heads, self.width), q, k, g, beta, state, self.starts())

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
    op.__name__: op for op in (selective_scan, ssd, delta_rule, causal_conv, add_norm)
}


# The sizes of Mamba-130m, Mamba2-130m and SmolLM2-135M, and the heads of Qwen3.5, for a Sampler.
# A GPU compiles other tiles for small ones.
REAL_SIZES: dict[str, dict[str, Any]] = {
    "selective_scan": {"groups": 1, "width": 1536, "size": 16},
    "ssd": {"groups": 1, "heads": 24, "width": 64, "size": 128},
    "delta_rule": {"groups": 2, "heads": 2, "width": 128, "size": 128},
    "causal_conv": {"groups": 1, "width": 1792, "size": 4},
    "add_norm": {"groups": 1, "width": 768},
    "attention": {"groups": 3, "heads": 3, "width": 64},
    "loss": {"width": 768, "size": 50280},
}


def errors(
    name: str, args: NamedTuple, backend: Backend | None = None, gradients: bool = True, against: Backend = "reference"
) -> dict[str, float]:
    """The relative error of each result and each gradient. A value that is not finite has an infinite one.

    For a row that is too long to read a token at a time, `against="torch"` takes the torch path in float64.
    """
    exact = args._make(_double(a) if isinstance(a, Tensor) else a for a in args)
    return _compare(_run(name, args, backend, gradients), _run(name, exact, against, gradients))


def attention_errors(
    sampler: Sampler, segments: Segments, pattern: Pattern, cached: int = 0, gradients: bool = True
) -> dict[str, float]:
    """Like `errors`, for attention over `cached` earlier keys and the tokens of `segments`."""

    def heads(tokens: int, count: int, width: int) -> Tensor:
        return sampler.normal(segments.batch, tokens, count, width).to(sampler.dtype).transpose(1, 2)

    features, keys = sampler.width * (2 if pattern.sinks else 1), cached + segments.length
    inputs = {
        "q": heads(segments.length, sampler.groups * sampler.heads, features),
        "k": heads(keys, sampler.groups, features),
        "v": heads(keys, sampler.groups, sampler.width),
    }
    leaves = {name: x.requires_grad_(gradients) for name, x in inputs.items()}
    exact = {name: _double(x).requires_grad_(gradients) for name, x in inputs.items()}
    found = attention(leaves["q"], leaves["k"], leaves["v"], segments, pattern)
    wanted = attention_reference(exact["q"], exact["k"], exact["v"], segments.to(exact["q"].device), pattern)
    return _compare(_with_gradients([found], leaves), _with_gradients([wanted], exact))


def loss_errors(sampler: Sampler) -> dict[str, float]:
    """Like `errors`, for the log-probabilities under a head with a vocabulary of `sampler.size`."""
    head = nn.Linear(sampler.width, sampler.size, bias=False, device="meta")
    head.weight = nn.Parameter((sampler.normal(sampler.size, sampler.width) / sampler.width**0.5).to(sampler.dtype))
    hidden = sampler.tokens(sampler.width).requires_grad_()
    targets = sampler.integers(sampler.size).masked_fill(sampler.starts(), IGNORE)
    found = token_logprobs(hidden, head, targets, sampler.size)

    leaves = {"hidden": hidden, "weight": head.weight}
    exact = {name: _double(x).requires_grad_() for name, x in leaves.items()}
    logits = F.linear(exact["hidden"], exact["weight"]).flatten(0, 1)
    wanted = -F.cross_entropy(logits, targets.flatten().to(logits.device), reduction="none").view(targets.shape)
    return _compare(_with_gradients([found], leaves), _with_gradients([wanted], exact))


def relative_error(found: Tensor, wanted: Tensor) -> float:
    if found.shape != wanted.shape:
        return float("inf")
    if not wanted.numel():
        return 0.0
    wanted = _double(wanted)
    found = _double(found).to(wanted.device)
    return float(((found - wanted).abs().max() / wanted.abs().max().clamp(min=1e-30)).nan_to_num(float("inf")))


def _compare(found: dict[str, Tensor], wanted: dict[str, Tensor]) -> dict[str, float]:
    return {key: relative_error(found[key], value) for key, value in wanted.items()}


def _double(x: Tensor) -> Tensor:
    x = x.detach() if x.is_cuda else x.detach().cpu()  # other accelerators may lack float64
    return x.to(torch.promote_types(x.dtype, torch.float64)) if x.is_floating_point() or x.is_complex() else x


def _run(name: str, args: NamedTuple, backend: Backend | None, gradients: bool) -> dict[str, Tensor]:
    tensors = {field: a for field, a in args._asdict().items() if isinstance(a, Tensor)}
    leaves = {
        f: a.detach().requires_grad_(gradients) for f, a in tensors.items() if a.is_floating_point() or a.is_complex()
    }
    return _with_gradients(OPS[name](args._replace(**leaves), backend), leaves)


def _with_gradients(outputs: Sequence[Tensor], leaves: dict[str, Tensor]) -> dict[str, Tensor]:
    results = dict(zip(("output", "second output"), outputs))
    if not any(x.requires_grad for x in leaves.values()):
        return results
    random = torch.Generator().manual_seed(1)
    # Eighths are exact in every type, so that both runs are given the same gradients.
    weights = [torch.randint(-8, 9, (2, *r.shape), generator=random).to(r.device) / 8 for r in results.values()]
    given = [(torch.complex(*w) if r.is_complex() else w[0]).to(r.dtype) for w, r in zip(weights, results.values())]
    grads = torch.autograd.grad(list(results.values()), list(leaves.values()), given, materialize_grads=True)
    return results | {f"gradient of {field}": grad for field, grad in zip(leaves, grads)}
