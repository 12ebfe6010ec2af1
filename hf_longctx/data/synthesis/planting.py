"""Plants facts in a text."""

import bisect
from collections.abc import Sequence

from hf_longctx.data.encode import Encoder

_REACH = 64  # tokens that a needle may move, to lie between sentences
_ENDS = (".", "!", "?", "。", "！", "？", "\n\n")


def plant(
    hay: Sequence[int], needles: Sequence[list[int]], depths: Sequence[float], encoder: Encoder
) -> tuple[list[int], list[range]]:
    """Put each needle into `hay` at its depth, between sentences if it can be. Returns the tokens and their places."""
    words = encoder.tokenizer.batch_decode([[token] for token in hay])
    edges = [0, *(index + 1 for index, word in enumerate(words) if word.endswith(_ENDS))]
    places = [edge_before(edges, round(depth * len(hay)), len(hay)) for depth in depths]
    tokens, spans, taken = list[int](), [range(0)] * len(needles), 0
    for number in sorted(range(len(needles)), key=places.__getitem__):
        tokens += hay[taken : places[number]]
        spans[number] = range(len(tokens), len(tokens) + len(needles[number]))
        tokens += needles[number]
        taken = places[number]
    return [*tokens, *hay[taken:]], spans


def edge_before(edges: list[int], at: int, room: int) -> int:
    """Return the last end of a sentence up to `at` if that is near, and else `at`."""
    before = edges[bisect.bisect_right(edges, at) - 1]
    return before if at - before <= min(_REACH, room // 4) else at
