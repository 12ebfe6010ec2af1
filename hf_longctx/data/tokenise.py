"""Tokenises a text of any length in bounded memory, with the result of one pass."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from hf_longctx.data.rows import Ints

# A tokenizer takes about 150 bytes a character, so a longer text is read in windows that overlap.
WINDOW = 1 << 18
_OVERLAP = 1 << 12


class Placed(NamedTuple):
    ids: Ints
    offsets: Ints  # (tokens, 2): the characters at which each token begins and ends


def placed_tokens(tokenizer: PreTrainedTokenizerBase, text: str, control: bool = False) -> Placed:
    """Return a text's tokens with their places. Only with `control` does a spelling become a control token."""
    return joined(list(windows(tokenizer, text, control)))


def joined(parts: list[Placed]) -> Placed:
    return Placed(np.concatenate([part.ids for part in parts]), np.concatenate([part.offsets for part in parts]))


def windows(tokenizer: PreTrainedTokenizerBase, text: str, control: bool = False) -> Iterator[Placed]:
    """Yield a text's tokens, a window at a time. Those near a window's edge come from its neighbour."""
    start, size = 0, WINDOW
    done = 0  # the tokens that begin before this character have been yielded
    while done <= len(text):
        found = tokenizer(
            text[start : start + size],
            add_special_tokens=False,
            split_special_tokens=not control,
            return_offsets_mapping=True,
            return_attention_mask=False,
            verbose=False,
        )
        offsets = start + np.array(found["offset_mapping"], np.int64).reshape(-1, 2)
        begins = offsets[:, 0]
        if start + size >= len(text):
            seam = len(text) + 1
        else:
            # Both the seam and the next window begin at a token, so that a long run is divided as before.
            seam, following = (begins[begins <= start + size - n * _OVERLAP].max(initial=start) for n in (1, 2))
            if following <= done or seam - following < _OVERLAP // 2:  # a token as long as the overlap
                size *= 2
                continue
            start = following
        taken = (begins >= done) & (begins < seam)
        yield Placed(np.array(found["input_ids"], np.int64)[taken], offsets[taken])
        done, size = seam, WINDOW
