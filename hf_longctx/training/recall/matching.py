"""The first phase: each layer learns alone to attend as the teacher does. No gradient passes through the model."""

import random

import torch
from torch import Tensor

from hf_longctx.layers.attention import Attention
from hf_longctx.layers.rope import Frequencies
from hf_longctx.training.recall.mixing import LayerMixing
from hf_longctx.training.recall.pages import QUERY_STEP, Page, Teacher
from hf_longctx.training.recall.reading import View

_QUERIES = 48
_ON_QUESTIONS = 0.55  # the share of the steps whose queries are a page's questions, and not its text


class Matching:
    """Some queries of a page with the keys before them, as the teacher sees them and as the student does.

    Half of the time both see the same positions. Otherwise the student sees the earlier keys spread further back.
    """

    def __init__(self, page: Page, teacher: Teacher, frequencies: Frequencies, length: int, rng: random.Random) -> None:
        self.page, device = page, page.ids.device
        end = len(page.ids) if rng.random() < _ON_QUESTIONS else rng.randint(len(page.ids) // 8, page.body)
        kept = end // QUERY_STEP
        self.tokens = kept * QUERY_STEP
        near = far = rng.randint(self.tokens, teacher.length) if teacher.length > len(page.ids) else self.tokens
        if rng.random() < 0.5:
            far = round(length - (length - near) * rng.random() ** 2)
        among = range(kept - max(kept // 4, 1), kept)
        self.queries = torch.tensor(rng.sample(among, min(_QUERIES, len(among))), device=device)
        columns = (self.queries + 1) * QUERY_STEP - 1
        seen, shown = _spread(self.tokens, near).to(device), _spread(self.tokens, far).to(device)
        self.teacher = View.of(teacher.frequencies, seen[columns], seen)
        self.student = View.of(frequencies, shown[columns], shown)

    def loss(self, layer: Attention, mixing: LayerMixing) -> Tensor:
        """The cross-entropy of the student's attention against the teacher's, as a mean over heads and queries."""
        q, k = self.page.queries[layer.layer_idx][:, self.queries], self.page.keys[layer.layer_idx][:, : self.tokens]
        with torch.no_grad():
            wanted = self.teacher.scores(layer, q, k, None).softmax(-1)
        return -(wanted * self.student.scores(layer, q, k, mixing).log_softmax(-1)).sum(-1).mean()


def _spread(tokens: int, length: int) -> Tensor:
    """Positions that fill `length`. The later half of the tokens stay side by side."""
    early = tokens // 2
    spread = torch.arange(early) * (length - tokens + early) // early
    return torch.cat([spread, torch.arange(length - tokens + early, length)])
