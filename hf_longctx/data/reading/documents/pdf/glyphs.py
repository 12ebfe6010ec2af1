"""Lists the characters that a page of a PDF shows, in reading order and with their places."""

import ctypes
import itertools
import math
import statistics
from dataclasses import dataclass

import numpy as np
from pypdfium2 import PdfPage, PdfTextPage, raw

LINE_END_HYPHEN = "\x02"  # PDFium puts this for a hyphen that ends a line, and leaves the line's end out
_INVISIBLE_MODES = (raw.FPDF_TEXTRENDERMODE_INVISIBLE, raw.FPDF_TEXTRENDERMODE_CLIP)
_PICTURES = [raw.FPDF_PAGEOBJ_IMAGE, raw.FPDF_PAGEOBJ_PATH]
_MOST_PIXELS = 2000  # along a page's longer side, when it is drawn
FAINTEST = 16  # of 255: the least contrast that counts as ink

Box = tuple[float, float, float, float]  # left, bottom, right, top


@dataclass(eq=False)
class Run:
    """Characters that are drawn together, in one font and on one baseline."""

    size: float
    direction: tuple[float, float]  # along the baseline, of length 1
    may_be_hidden: bool = False


@dataclass
class Glyph:
    text: str
    run: Run | None = None  # None for white space, which has no place
    origin: tuple[float, float] = (0, 0)
    box: Box = (0, 0, 0, 0)


def visible_glyphs(page: PdfPage) -> list[Glyph]:
    """Return a page's characters, without those that lie off the page or leave no trace on it."""
    text, (left, bottom, right, top) = _upright_text(page), page.get_bbox()
    runs: dict[int | None, Run] = {}
    glyphs = [_glyph(text, index, runs) for index in range(text.count_chars())]
    glyphs = [g for g in glyphs if not g.run or _overlap(g.box, (left, bottom, right, top))]
    suspects = [glyph for glyph in glyphs if glyph.run and glyph.run.may_be_hidden]
    is_a_scan = len(suspects) == sum(1 for glyph in glyphs if glyph.run) and any(page.get_objects(_PICTURES))
    hidden = set() if is_a_scan else _hidden_runs(page, suspects)  # OCR lays its text invisibly over a scan
    return [glyph for glyph in glyphs if glyph.run not in hidden]


def _upright_text(page: PdfPage) -> PdfTextPage:
    """Turn a page so that most of its text is upright. PDFium orders text as the page shows it."""
    text = page.get_textpage()
    angles = (math.degrees(raw.FPDFText_GetCharAngle(text, index)) for index in range(0, text.count_chars(), 16))
    upright = statistics.mode([-90 * round(angle / 90) % 360 for angle in angles] or [0])
    if upright == page.get_rotation():
        return text
    page.set_rotation(upright)
    return page.get_textpage()


def _glyph(text: PdfTextPage, index: int, runs: dict[int | None, Run]) -> Glyph:
    """Read one character. `runs` keeps those that have been met, by PDFium's address for them."""
    code = raw.FPDFText_GetUnicode(text, index)
    character = LINE_END_HYPHEN if code == 0xFFFE else chr(code) if 0 < code < 0x110000 else ""
    if not character.strip():
        return Glyph(character.replace("\r", ""))
    drawn = raw.FPDFText_GetTextObject(text, index)
    address = ctypes.cast(drawn, ctypes.c_void_p).value
    if address not in runs:
        matrix = raw.FS_MATRIX()
        raw.FPDFText_GetMatrix(text, index, matrix)
        size = abs(raw.FPDFText_GetFontSize(text, index)) * math.hypot(matrix.c, matrix.d)
        angle = math.atan2(matrix.b, matrix.a)
        runs[address] = Run(size, (math.cos(angle), math.sin(angle)), _may_be_hidden(drawn))
    x, y = ctypes.c_double(), ctypes.c_double()
    raw.FPDFText_GetCharOrigin(text, index, x, y)
    return Glyph(character, runs[address], (x.value, y.value), text.get_charbox(index))


def _may_be_hidden(drawn: raw.FPDF_PAGEOBJECT) -> bool:
    """Whether text is drawn invisibly, in white, or on a layer that may be switched off."""
    red, green, blue, alpha = (ctypes.c_uint() for _ in range(4))
    has_colour = raw.FPDFPageObj_GetFillColor(drawn, red, green, blue, alpha)
    is_faint = has_colour and (not alpha.value or min(red.value, green.value, blue.value) > 255 - FAINTEST)
    marks = (raw.FPDFPageObj_GetMark(drawn, index) for index in range(raw.FPDFPageObj_CountMarks(drawn)))
    return is_faint or raw.FPDFTextObj_GetTextRenderMode(drawn) in _INVISIBLE_MODES or "OC" in map(_name, marks)


def _name(mark: raw.FPDF_PAGEOBJECTMARK) -> str:
    name, length = (raw.FPDF_WCHAR * 64)(), ctypes.c_ulong()
    raw.FPDFPageObjMark_GetName(mark, name, ctypes.sizeof(name), length)
    return bytes(name).decode("utf-16-le", errors="replace").rstrip("\0")


def _hidden_runs(page: PdfPage, suspects: list[Glyph]) -> set[Run | None]:
    """Draw the page, and return the runs in whose place it is blank.

    Only suspects are looked at, since text in a font that this machine lacks would be blank too.
    """
    if not suspects:
        return set()
    picture = page.render(min(2, _MOST_PIXELS / max(page.get_size())), grayscale=True)
    pixels, places = picture.to_numpy(), picture.get_posconv(page)
    hidden = set()
    for run, glyphs in itertools.groupby(suspects, lambda glyph: glyph.run):
        corners = np.array([glyph.box for glyph in glyphs]).reshape(-1, 2)
        ends = np.array([places.to_bitmap(*corners.min(0)), places.to_bitmap(*corners.max(0))]).clip(0)
        (left, top), (right, bottom) = ends.min(0), ends.max(0)
        patch = pixels[max(top - 1, 0) : bottom + 2, max(left - 1, 0) : right + 2]
        if not patch.size or np.ptp(patch) < FAINTEST:
            hidden.add(run)
    return hidden


def _overlap(one: Box, other: Box) -> bool:
    return one[0] <= other[2] and other[0] <= one[2] and one[1] <= other[3] and other[1] <= one[3]
