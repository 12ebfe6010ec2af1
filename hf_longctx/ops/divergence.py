"""The KL divergence between two models' next-token distributions, without a length × vocabulary matrix."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from hf_longctx.ops.linear import product
from hf_longctx.ops.logprobs import AS_IT_IS, Finish, add_product, bare_weight, chunk_rows
from hf_longctx.ops.tensors import widen

# Log-probabilities below this count as this in `exp`. Their subnormal results would slow a CPU's products.
_LEAST_LOGPROB = -60.0


class Prediction(NamedTuple):
    """Next-token distributions in a compact form: the softmax of `finish(head(hidden))`."""

    hidden: Tensor  # (..., width)
    head: Callable[[Tensor], Tensor]
    finish: Finish = AS_IT_IS


def token_divergence(student: Prediction, teacher: Prediction, vocab_size: int, wanted: Tensor | None = None) -> Tensor:
    """Return KL(teacher ‖ student) at each token, in nats, or 0 where the boolean `wanted` is false.

    The two may differ in width, but share their tokens and their vocabulary. The teacher is a fixed target, and gets
    no gradient. Its head is called again in backward if the student's head is trained.
    """
    shape, device = student.hidden.shape[:-1], student.hidden.device
    if teacher.hidden.shape[:-1] != shape or (wanted is not None and wanted.shape != shape):
        raise ValueError(f"The teacher's states and `wanted` must have the student's tokens, {tuple(shape)}.")
    hidden = student.hidden.reshape(-1, student.hidden.shape[-1])
    tokens = torch.arange(len(hidden), device=device) if wanted is None else wanted.flatten().to(device).nonzero()[:, 0]
    rows = max(1, chunk_rows(hidden, vocab_size) // 2)  # both models' logits are held
    chunks = tokens.split(rows) if len(tokens) else ()
    target = _teacher_logprobs(teacher)

    if (weight := bare_weight(student.head, hidden)) is not None:
        work = _Work(target, student.finish, chunks, torch.is_grad_enabled())
        return _LinearDivergence.apply(hidden, weight, work).view(shape)

    def chunk(states: Tensor, index: Tensor) -> Tensor:
        log_q = student.finish(widen(student.head(states))).log_softmax(1)
        log_p = target(index, log_q)
        return (log_p.exp() * (log_p - log_q)).sum(1).to(device)

    parts = [checkpoint(chunk, hidden[index], index, use_reentrant=False) for index in tokens.split(rows)]
    return widen(hidden.new_zeros(len(hidden))).index_put((tokens,), torch.cat(parts)).view(shape)


def _teacher_logprobs(teacher: Prediction) -> Callable[[Tensor, Tensor], Tensor]:
    """Make the function that gives the teacher's log-probabilities at some tokens, to match the student's there."""
    hidden = teacher.hidden.detach().reshape(-1, teacher.hidden.shape[-1])
    device = hidden.device.type
    autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
    with torch.no_grad():
        weight = bare_weight(teacher.head, hidden)

    @torch.no_grad()
    def at(index: Tensor, log_q: Tensor) -> Tensor:
        states = hidden[index.to(hidden.device)]
        if weight is None:
            with torch.autocast(*autocast):
                logits = teacher.head(states)
        else:
            with torch.autocast(device, enabled=False):
                logits = product(states.to(weight.dtype), weight)
        if logits.shape != log_q.shape:
            raise ValueError(f"The teacher has {logits.shape[1]:,} logits, and the student {log_q.shape[1]:,}.")
        return teacher.finish(logits.to(log_q)).log_softmax(1)

    return at


@dataclass
class _Work:
    """All that the linear form needs beside the student's states and weight."""

    target: Callable[[Tensor, Tensor], Tensor]
    finish: Finish
    chunks: tuple[Tensor, ...]  # of token indices
    differentiates: bool

    def chunk(self, states: Tensor, weight: Tensor, index: Tensor, with_slope: bool) -> tuple[Tensor, Tensor | None]:
        """Each token's divergence, and if asked its slope by the head's output, (tokens, vocabulary)."""
        logits = self.finish(widen(product(states, weight)))
        log_q = logits.log_softmax(1)
        log_p = self.target(index, log_q)
        p = log_p.clamp(min=_LEAST_LOGPROB).exp_()
        divergence = log_p.sub_(log_q).mul_(p).sum(1)
        if not with_slope:
            return divergence, None
        slope = log_q.clamp_(min=_LEAST_LOGPROB).exp_().sub_(p)  # q − p
        if self.finish.cap:
            slope.mul_(logits.div_(self.finish.cap).square_().neg_().add_(1))  # 1 − tanh²
        if self.finish.scale != 1:
            slope.mul_(self.finish.scale)
        return divergence, slope


class _LinearDivergence(torch.autograd.Function):
    """The divergence under a head that is one matrix.

    A token's gradient is its own slope times one number. With a frozen head, forward therefore keeps each slope, which
    is as small as a hidden state, and backward computes no logits. A trained head needs them again.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, work: _Work) -> Tensor:
        keeps_slopes = work.differentiates and hidden.requires_grad and not ctx.needs_input_grad[1]
        divergences = widen(hidden.new_zeros(len(hidden)))
        slopes = torch.zeros_like(hidden) if keeps_slopes else None
        with torch.autocast(hidden.device.type, enabled=False):
            for index in work.chunks:
                divergence, slope = work.chunk(hidden[index].to(weight.dtype), weight, index, keeps_slopes)
                divergences[index] = divergence.to(divergences.dtype)
                if slopes is not None and slope is not None:
                    slopes[index] = (slope.to(weight.dtype) @ weight).to(slopes.dtype)
        ctx.work = None if keeps_slopes else work
        ctx.save_for_backward(*([slopes] if keeps_slopes else [hidden, weight]))
        return divergences

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        if ctx.work is None:
            (slopes,) = ctx.saved_tensors
            return (slopes * grad[:, None]).to(slopes.dtype), None, None
        hidden, weight = ctx.saved_tensors
        d_hidden, d_weight = torch.zeros_like(hidden), weight.new_zeros(weight.shape, dtype=grad.dtype)
        with torch.autocast(hidden.device.type, enabled=False):
            for index in ctx.work.chunks:
                states = hidden[index].to(weight.dtype)
                d_logits = ctx.work.chunk(states, weight, index, True)[1].mul_(grad[index, None]).to(weight.dtype)
                d_hidden[index] = (d_logits @ weight).to(hidden.dtype)
                add_product(d_weight, d_logits.T, states)
        return d_hidden, d_weight.to(weight.dtype), None
