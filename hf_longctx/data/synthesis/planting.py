"""Plants facts in a text. The measures, the stages and the synthesis of samples all build their texts with this."""

import bisect
from collections.abc import Sequence

from hf_longctx.data.encode import Encoder

_REACH = 64  # tokens that a needle may move, to lie between sentences
_ENDS = (".", "!", "?", "。", "！", "？", "\n\n")


def plant(
    hay: Sequence[int],
    needles: Sequence[list[int]],
    depths: Sequence[float],
    encoder: Encoder,
    edges: Sequence[int] | None = None,
) -> tuple[list[int], list[range]]:
    """Put each needle into `hay` at its depth, from 0 to 1. Returns the tokens, and the place of each needle.

    A needle lies between sentences if it can. Given `edges`, it lies at the nearest of these places instead.
    """
    places = [round(depth * len(hay)) for depth in depths]
    if edges is None:
        ends = _sentence_ends(hay, encoder)
        places = [_end_before(ends, place, reach=min(_REACH, len(hay) // 4)) for place in places]
    else:
        places = [min(edges, key=lambda edge: abs(edge - place)) for place in places]
    tokens, spans, taken = list[int](), [range(0)] * len(needles), 0
    for number in sorted(range(len(needles)), key=lambda number: (places[number], depths[number])):
        tokens += hay[taken : places[number]]
        spans[number] = range(len(tokens), len(tokens) + len(needles[number]))
        tokens += needles[number]
        taken = places[number]
    return [*tokens, *hay[taken:]], spans


def _sentence_ends(hay: Sequence[int], encoder: Encoder) -> list[int]:
    tokens = list(set(hay))
    words = encoder.tokenizer.batch_decode([[token] for token in tokens]) if tokens else []
    closing = {token for token, word in zip(tokens, words) if word.endswith(_ENDS)}
    return [0, *(index + 1 for index, token in enumerate(hay) if token in closing)]


def _end_before(ends: list[int], place: int, reach: int) -> int:
    """Return the last of `ends` up to `place` if that is within reach, and else `place`."""
    before = ends[bisect.bisect_right(ends, place) - 1]
    return before if place - before <= reach else place
