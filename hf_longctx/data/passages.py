"""Cuts a text into parts of a given number of tokens."""

import array
import bisect
import re
from collections.abc import Sequence

from hf_longctx.data.encode import Encoder

_SENTENCE_END, _WORD_END = r"[.!?](?=\s)|[\u3002\uff01\uff1f]", r"\S(?=\s)"
AT_LINES = (r"\n+", _SENTENCE_END, _WORD_END)
AT_PARAGRAPHS = (r"\n\n+", _SENTENCE_END, r"\n", _WORD_END)  # in wrapped prose, a line ends in mid-sentence


def split_text(encoder: Encoder, text: str, size: int, cuts: Sequence[str] = AT_LINES) -> list[tuple[str, int]]:
    """Split a text into parts of up to `size` tokens, and return each with its size. Joined, they are the text.

    A part ends after the first of the patterns in `cuts` that occurs in its second half.
    """
    begins, parts, at = array.array("q", encoder.begins(text)), [], 0
    begins.append(len(text))
    begins[0] = 0
    while at < len(begins) - 1:
        end = min(at + size, len(begins) - 1)
        low = begins[at + size // 2] if end < len(begins) - 1 else len(text)
        for pattern in cuts:
            if marks := list(re.finditer(pattern, text[low : begins[end]])):
                end = bisect.bisect_left(begins, low + marks[-1].end(), at + 1, end)
                break
        parts.append((text[begins[at] : begins[end]], end - at))
        at = end
    return parts
