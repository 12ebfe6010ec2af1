"""Perplexity by position, weighted by tokens, without full logits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from hf_longctx.models.causal_lm import CausalLM
from hf_longctx.ops.logprobs import IGNORE, token_logprobs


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
def position_losses(
    model: CausalLM, documents: Sequence[Mapping[str, Any]], progress: str | None = None
) -> PositionLosses:
    """Read each document, `{"input_ids", "labels"?}`, in one pass. `progress` labels a bar that moves by layers."""
    longest = max(len(document["input_ids"]) for document in documents)
    losses = PositionLosses(torch.zeros(longest, dtype=torch.float64), torch.zeros(longest, dtype=torch.long))
    layers, was_training = model.model.layers, model.training
    with tqdm(total=len(documents) * len(layers), desc=progress, unit="layer", disable=progress is None) as bar:
        hooks = [layer.register_forward_hook(lambda *_: bar.update() and None) for layer in layers]
        try:
            model.eval()
            for document in documents:
                ids = torch.tensor([document["input_ids"]], device=model.device)
                targets = torch.tensor(document.get("labels", document["input_ids"])[1:])
                hidden = model.model(ids, use_cache=False).last_hidden_state
                logprobs = token_logprobs(hidden[0, :-1], model.lm_head, targets, model.config.vocab_size)
                losses.total[1 : ids.shape[1]] -= logprobs.cpu()
                losses.count[1 : ids.shape[1]] += targets != IGNORE
        finally:
            model.train(was_training)
            for hook in hooks:
                hook.remove()
    return losses
