"""The log-probability of each target token, without a length × vocabulary matrix."""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from hf_longctx.ops import backend as backends
from hf_longctx.ops.internals import cpu_has_bfloat16, has_hooks
from hf_longctx.ops.linear import product
from hf_longctx.ops.tensors import widen

IGNORE = -100  # the label of a token that is not predicted

# Logits held at a time, counted in float32. A GPU needs tall chunks to stay busy.
CPU_CHUNK_BYTES = 64 << 20
CHUNK_BYTES = 512 << 20


class Finish(NamedTuple):
    """What a model does to its head's output: it scales it, and may then cap it softly."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        if self.cap:
            return torch.tanh(logits * (self.scale / self.cap)) * self.cap
        return logits if self.scale == 1 else logits * self.scale


AS_IT_IS = Finish()


def token_logprobs(
    hidden: Tensor, head: Callable[[Tensor], Tensor], targets: Tensor, vocab_size: int, finish: Finish = AS_IT_IS
) -> Tensor:
    """Return each target's log-probability, or 0 if it is ignored. `hidden` is (..., width), and `targets` (...)."""
    flat, wanted = hidden.flatten(0, -2), targets.flatten().to(hidden.device)
    rows = chunk_rows(hidden, vocab_size)
    if (weight := bare_weight(head, hidden)) is not None:
        flat = flat if finish.scale == 1 else flat * finish.scale
        if not (flat.itemsize == 2 and weight.dtype == torch.float32):  # widening is left to each chunk
            flat = flat.to(weight.dtype)
        return _linear_logprobs(flat, weight, wanted, rows, finish.cap or 0)[0].view(targets.shape)

    def chunk(states: Tensor, labels: Tensor) -> Tensor:
        logits = finish(widen(head(states)))
        return -F.cross_entropy(logits, labels.to(logits.device), ignore_index=IGNORE, reduction="none")

    parts = [checkpoint(chunk, *part, use_reentrant=False) for part in zip(flat.split(rows), wanted.split(rows))]
    return torch.cat(parts).view(targets.shape)


def chunk_rows(hidden: Tensor, vocab_size: int) -> int:
    """How many tokens' logits are held at a time."""
    return max(1, (CPU_CHUNK_BYTES if hidden.is_cpu else CHUNK_BYTES) // (4 * vocab_size))


def bare_weight(head: object, hidden: Tensor) -> Tensor | None:
    """The head's weight in the type to multiply in, or None if the weight alone does not say what the head does.

    Adapters, quantisation, sharding and hooks do more.
    """
    if type(head) is not nn.Linear or type(head.weight) is not nn.Parameter or head.bias is not None or has_hooks(head):
        return None
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else head.weight.dtype
    if dtype == torch.bfloat16 and hidden.is_cpu and not cpu_has_bfloat16():
        dtype = torch.float32
    return head.weight.to(dtype)


def _chunks(targets: Tensor, rows: int) -> tuple[Tensor, ...]:
    """Indices of the tokens that are predicted: a prompt's tokens cost nothing."""
    return (targets != IGNORE).nonzero()[:, 0].split(rows)


def _kernels(hidden: Tensor) -> ModuleType | None:
    """Import the Triton kernels, if they are the backend for these states."""
    on_triton = backends.choose(hidden.device, hidden.dtype).backend == "triton"
    return importlib.import_module("hf_longctx.ops.gpu.softmax") if on_triton else None


def _check_targets(targets: Tensor, vocab_size: int) -> None:
    """Refuse a target outside the vocabulary. The kernels do no bounds checks."""
    outside = (targets != IGNORE) & ((targets < 0) | (targets >= vocab_size))
    if outside.any():
        raise ValueError(
            f"A label is {int(targets[outside][0])}, but each must be {IGNORE} or from 0 to {vocab_size - 1}."
        )


@torch.library.custom_op("hf_longctx::linear_logprobs", mutates_args=())
def _linear_logprobs(
    hidden: Tensor, weight: Tensor, targets: Tensor, rows: int, cap: float = 0
) -> tuple[Tensor, Tensor]:
    """Return each target's log-probability, and the log-sum-exp that turns logits into probabilities in backward."""
    logprobs, normalisers = (t.zero_() for t in _outputs(hidden))
    buffer = weight.new_empty(min(rows, len(hidden)), len(weight))
    if kernels := _kernels(hidden):
        _check_targets(targets, len(weight))
    for index in _chunks(targets, rows):
        logits = _logits(hidden[index].to(weight.dtype), weight, cap, buffer)
        if kernels:
            kernels.read_logits(logits, index, targets, logprobs, normalisers)
            continue
        logits = widen(logits)
        chosen, top = logits.gather(1, targets[index, None])[:, 0], logits.amax(1)
        normalisers[index] = normaliser = logits.sub_(top[:, None]).exp_().sum(1).log() + top
        logprobs[index] = chosen - normaliser
        del logits  # or two chunks would be held, where the product makes a new one
    return logprobs, normalisers


@torch.library.custom_op("hf_longctx::linear_logprobs_backward", mutates_args=())
def _backward(
    grad: Tensor,
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    normalisers: Tensor,
    rows: int,
    cap: float,
    train_head: bool,
) -> tuple[Tensor, Tensor]:
    d_hidden = hidden.new_zeros(hidden.shape)
    d_weight = weight.new_zeros(weight.shape if train_head else 0, dtype=grad.dtype)
    buffer = weight.new_empty(min(rows, len(hidden)), len(weight))
    into_gradient = kernels.into_gradient if (kernels := _kernels(hidden)) else _into_gradient
    for index in _chunks(targets, rows):
        states = hidden[index].to(weight.dtype)
        logits = _logits(states, weight, cap, buffer)
        slope = (logits / cap).square_().neg_().add_(1) if cap else None  # of the cap: 1 − tanh²
        d_logits = into_gradient(logits, index, targets, grad, normalisers)
        d_logits = d_logits if slope is None else d_logits.mul_(slope)
        d_hidden[index] = (d_logits @ weight).to(hidden.dtype)
        if train_head:
            add_product(d_weight, d_logits.T, states)
        del logits, d_logits
    return d_hidden, d_weight.to(weight.dtype)


def _logits(states: Tensor, weight: Tensor, cap: float, buffer: Tensor) -> Tensor:
    logits = product(states, weight, out=buffer[: len(states)])
    return logits.div_(cap).tanh_().mul_(cap) if cap else logits


def _into_gradient(logits: Tensor, index: Tensor, targets: Tensor, grad: Tensor, normalisers: Tensor) -> Tensor:
    """The gradient of the logits of the tokens at `index`, which may overwrite them."""
    error = widen(logits).sub_(normalisers[index, None]).exp_()
    error[torch.arange(len(index), device=index.device), targets[index]] -= 1  # probabilities less the one-hot
    return error.mul_(-grad[index, None]).to(logits.dtype)


def add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """Add `a @ b` to `total`, which is float32 where they are in half precision."""
    if a.dtype == total.dtype:
        total.addmm_(a, b)
    elif a.numel() and a.is_cuda and not torch.version.hip and torch.cuda.get_device_capability(a.device)[0] >= 8:
        torch.addmm(total, a, b, out_dtype=total.dtype, out=total)  # with no rounded product in between
    else:
        total += a @ b


def _outputs(hidden: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    dtype = torch.promote_types(hidden.dtype, torch.float32)
    return hidden.new_empty(hidden.shape[0], dtype=dtype), hidden.new_empty(hidden.shape[0], dtype=dtype)


def _gradients(grad: Tensor, hidden: Tensor, weight: Tensor, *rest: object) -> tuple[Tensor, Tensor]:
    return hidden.new_empty(hidden.shape), weight.new_empty(weight.shape if rest[-1] else 0)


def _remember(ctx: Any, inputs: tuple[object, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.rows, ctx.cap = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*tensors, output[1])


def _differentiate(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    train_head = ctx.needs_input_grad[1]
    d_hidden, d_weight = _backward(grad, *ctx.saved_tensors, ctx.rows, ctx.cap, train_head)
    return d_hidden, d_weight if train_head else None, None, None, None


_linear_logprobs.register_fake(_outputs)
_backward.register_fake(_gradients)
_linear_logprobs.register_autograd(_differentiate, setup_context=_remember)
