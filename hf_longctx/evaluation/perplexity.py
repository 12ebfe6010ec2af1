"""Perplexity by position, weighted by tokens, without full logits."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from tqdm.auto import tqdm

from hf_longctx.models.causal_lm import CausalLM
from hf_longctx.ops.logprobs import token_logprobs


@dataclass(frozen=True)
class PositionLosses:
    """Indexed by the position of the predicted token, so position 0 is empty."""

    total: Tensor  # the summed loss
    count: Tensor

    def __len__(self) -> int:
        return len(self.count)

    def tokens(self, begin: int = 0, end: int | None = None) -> int:
        return int(self.count[begin:end].sum())

    def perplexity(self, begin: int = 0, end: int | None = None) -> float:
        return float((self.total[begin:end].sum() / self.count[begin:end].sum()).exp())

    def ranges(self, most: int = 8) -> list[tuple[int, int]]:
        """At most `most` ranges of positions, each a power of two wide."""
        width = max(2, 1 << (-(-len(self) // most) - 1).bit_length())
        return [(begin, min(begin + width, len(self))) for begin in range(0, len(self), width)]


@torch.no_grad()
def position_losses(model: CausalLM, documents: Sequence[Sequence[int]], progress: str | None = None) -> PositionLosses:
    """Read each document in one pass. `progress` is the label of a progress bar, which moves layer by layer."""
    longest = max(map(len, documents))
    losses = PositionLosses(torch.zeros(longest, dtype=torch.float64), torch.zeros(longest, dtype=torch.long))
    layers, was_training = model.model.layers, model.training
    with tqdm(total=len(documents) * len(layers), desc=progress, unit="layer", disable=progress is None) as bar:
        hooks = [layer.register_forward_hook(lambda *_: bar.update() and None) for layer in layers]
        try:
            model.eval()
            for document in documents:
                ids = torch.tensor([document], device=model.device)
                hidden = model.model(ids, use_cache=False).last_hidden_state
                logprobs = token_logprobs(hidden[0, :-1], model.lm_head, ids[0, 1:], model.config.vocab_size)
                losses.total[1 : len(document)] -= logprobs.cpu()
                losses.count[1 : len(document)] += 1
        finally:
            model.train(was_training)
            for hook in hooks:
                hook.remove()
    return losses
