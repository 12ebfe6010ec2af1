"""Turns a page's glyphs into text: accents join their letters, and powers stay apart from their numbers."""

import itertools
import re
import unicodedata

from hf_longctx.data.reading.documents.notation import script
from hf_longctx.data.reading.documents.pdf.glyphs import Glyph, Run

# Accents that older fonts draw as glyphs of their own, and the marks that combine in their place.
_ACCENTS = dict(
    zip("`´^ˆ~˜¯˘˙¨˚˝ˇ¸˛", "\u0300\u0301\u0302\u0302\u0303\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327\u0328")
)
# PDFium spells out these ligatures of Hebrew and Arabic in the right order, if a font names them by their own codes.
_KNOWN_LIGATURES = {unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB1D, 0xFEFD)}
# In units of the font's size:
_SMALLER = 0.9  # a script is at most this large, unless it is raised by
_CLEARLY_RAISED = 0.25
_LEAST_SHIFT, _MOST_SHIFT = 0.08, 0.65  # of a script's baseline
_WIDEST_GAP = 0.35  # before a script
_WORD_GAP = 0.2


def spell(glyphs: list[Glyph]) -> str:
    text = _with_scripts(_with_accents(_with_ligatures(glyphs)))
    whole = text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")  # pairs come in two halves
    return re.sub(r"(?<! ) +\n", "\n", whole.replace("\xad", "")).strip()


def _with_ligatures(glyphs: list[Glyph]) -> list[Glyph]:
    """Mend glyphs that stand for several letters. PDFium reverses a right-to-left line letter by letter."""
    mended = []
    for _, group in itertools.groupby(glyphs, lambda glyph: (glyph.run, glyph.box)):
        parts = list(group)
        text = "".join(part.text for part in parts)
        is_one_glyph = len(parts) > 1 and parts[0].run
        is_reversed = is_one_glyph and any(unicodedata.bidirectional(letter) in ("R", "AL") for letter in text)
        mended += parts[::-1] if is_reversed and text not in _KNOWN_LIGATURES else parts
    return mended


def _with_accents(glyphs: list[Glyph]) -> list[Glyph]:
    """Join each accent to the letter that it is drawn over or under, which comes just before or after it."""
    joined = set()
    for index, accent in enumerate(glyphs):
        if accent.text not in _ACCENTS:
            continue
        for letter in glyphs[index + 1 : index + 2] + glyphs[max(index - 1, 0) : index]:
            if letter.text.isalpha() and letter.text not in _ACCENTS and _lies_over(accent, letter):
                dotted = letter.text.replace("\u0131", "i")
                letter.text = unicodedata.normalize("NFC", dotted + _ACCENTS[accent.text])
                joined.add(index)
                break
    return [glyph for index, glyph in enumerate(glyphs) if index not in joined]


def _lies_over(accent: Glyph, letter: Glyph) -> bool:
    if not letter.run:
        return False
    begin, end = _extent(letter, letter.run)
    return begin < sum(_extent(accent, letter.run)) / 2 < end


def _with_scripts(glyphs: list[Glyph]) -> str:
    """Write the glyphs out, with a sign before those that are raised or lowered from the baseline."""
    pieces: list[tuple[str, str]] = []  # each with its sign, if any
    base = last = None  # the last glyph on the baseline, and the last of all
    blank = ""  # the white space since then
    for glyph in glyphs:
        if not glyph.run:
            blank += glyph.text
            continue
        sign = ""
        if base and last and glyph.run is not base.run:
            sign = pieces[-1][1] if glyph.run is last.run else _sign(base, last, glyph)
            is_on_the_line = sign or (last is not base and abs(_rise(base, glyph)) < _LEAST_SHIFT)
            if is_on_the_line and blank.isspace() and "\n" in blank:  # PDFium takes a new baseline for a new line
                blank = " " if _gap(base, last, glyph) > _WORD_GAP else ""
        pieces += [(blank, sign if last and sign == pieces[-1][1] else "")] if blank else []
        pieces.append((glyph.text, sign))
        base, last, blank = base if sign else glyph, glyph, ""
    written = []
    for sign, group in itertools.groupby(pieces, lambda piece: piece[1]):
        text = "".join(text for text, _ in group)
        written.append(script(text, sign) if sign else text)
    return "".join(written) + blank


def _sign(base: Glyph, last: Glyph, glyph: Glyph) -> str:
    """Return "^" if a glyph is a superscript of `base`, "_" if it is a subscript, and else nothing."""
    assert base.run and glyph.run
    rise, ratio = _rise(base, glyph), glyph.run.size / (base.run.size or 1)
    is_script = ratio < _SMALLER or (ratio < 1 / _SMALLER and rise > _CLEARLY_RAISED)
    if is_script and _LEAST_SHIFT < abs(rise) < _MOST_SHIFT and -1 < _gap(base, last, glyph) < _WIDEST_GAP:
        return "^" if rise > 0 else "_"
    return ""


def _rise(base: Glyph, glyph: Glyph) -> float:
    """How far a glyph's baseline lies above that of `base`, in units of its size."""
    assert base.run
    x, y = base.run.direction
    return (x * (glyph.origin[1] - base.origin[1]) - y * (glyph.origin[0] - base.origin[0])) / (base.run.size or 1)


def _gap(base: Glyph, last: Glyph, glyph: Glyph) -> float:
    """The room between two glyphs along the line, in units of the size of `base`."""
    assert base.run
    return (_extent(glyph, base.run)[0] - _extent(last, base.run)[1]) / (base.run.size or 1)


def _extent(glyph: Glyph, line: Run) -> tuple[float, float]:
    """Where a glyph begins and ends along a line, which may run in any direction."""
    (x, y), (left, bottom, right, top) = line.direction, glyph.box
    corners = [x * across + y * up for across in (left, right) for up in (bottom, top)]
    return min(corners), max(corners)
