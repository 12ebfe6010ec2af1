"""What a mixer needs when each rank of a group holds an equal stretch of the same rows."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from hf_longctx.parallel.collectives import all_gather, all_to_all
from hf_longctx.segments import Segments


@dataclass
class Split:
    group: dist.ProcessGroup
    whole: Segments  # of the rows before they were split

    def by_heads(self, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        """From (batch, stretch, heads, d) to (batch, whole length, this rank's heads, d).

        Key heads are repeated if they do not divide among the ranks, and heads of zeros then fill the last ranks.
        """
        ranks = self.group.size()
        if k.shape[2] % ranks:
            k, v = (t.repeat_interleave(q.shape[2] // t.shape[2], 2) for t in (k, v))
            q, k, v = (F.pad(t, (0, 0, 0, -t.shape[2] % ranks)) for t in (q, k, v))
        parts = (t.unflatten(2, (ranks, -1)).movedim(2, 0) for t in (q, k, v))
        return [all_to_all(part, self.group).movedim(0, 1).flatten(1, 2) for part in parts]

    def own_heads(self, x: Tensor) -> Tensor:
        """Of one number for each query head, those of the heads that `by_heads` gives this rank."""
        ranks = self.group.size()
        return F.pad(x, (0, -len(x) % ranks)).view(ranks, -1)[self.group.rank()]

    def by_tokens(self, x: Tensor, heads: int) -> Tensor:
        """The inverse of `by_heads`, for attention's output."""
        parts = x.unflatten(1, (self.group.size(), -1)).movedim(1, 0)
        return all_to_all(parts, self.group).movedim(0, 2).flatten(2, 3)[:, :, :heads]

    def from_previous(self, x: Tensor, earlier: Tensor | None = None) -> Tensor:
        """The previous rank's x. The first rank gets zeros, or the last one's `earlier`: its x of the pass before.

        The zeros depend on x, so that the first rank joins the collective in backward.
        """
        is_last = self.group.rank() == self.group.size() - 1
        passed_on = x if earlier is None else torch.where(x.new_tensor(is_last, dtype=torch.bool), earlier, x)
        previous = all_gather(passed_on, self.group)[self.group.rank() - 1]
        return previous if self.group.rank() or earlier is not None else previous * 0

    def initial_state(
        self, left: Tensor, log_decay: Tensor, starts: Tensor | None, earlier: Tensor | None = None
    ) -> Tensor:
        """The state that enters this rank's stretch.

        `left` is what the stretch leaves when entered with zero, and `log_decay`, its ΣΔ·A, broadcasts to that.
        `earlier` is this rank's state after the pass before. The row goes on from that of the last rank.
        """
        decay = log_decay.exp()
        if starts is not None:
            decay = decay.masked_fill(starts.any(1).view(-1, *[1] * (decay.ndim - 1)), 0)
        state = torch.zeros_like(left) if earlier is None else all_gather(earlier, self.group)[-1]
        for rank, (kept, added) in enumerate(zip(all_gather(decay, self.group), all_gather(left, self.group))):
            # Later ranks are masked and not left out, so that every rank has the same graph.
            is_earlier = left.new_tensor(rank < self.group.rank(), dtype=torch.bool)
            state = torch.where(is_earlier, kept * state + added, state)
        return state
