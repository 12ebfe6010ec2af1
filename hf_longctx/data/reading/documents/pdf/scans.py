"""Tells a page of a PDF whose content is a picture, which may show text, from one that is typed or blank."""

import numpy as np
from pypdfium2 import PdfPage, raw

from hf_longctx.data.reading.documents.pdf.glyphs import FAINTEST, Box, Glyph

_PIXELS = 1000  # along a page's longer side, when it is drawn
_MARGIN = 0.12  # of a page's height or width, where page numbers and stamps lie


def is_scanned(page: PdfPage, glyphs: list[Glyph]) -> bool:
    """Whether the page shows something but has no text, or is one large picture with only a stamp in its margin."""
    if not any(glyph.text.strip() for glyph in glyphs):
        pixels = page.render(_PIXELS / max(page.get_size()), grayscale=True).to_numpy()
        return bool(np.ptp(pixels) >= FAINTEST)
    whole = page.get_bbox()
    if any(glyph.run and (glyph.run.may_be_hidden or not _is_in_margin(glyph.box, whole)) for glyph in glyphs):
        return False  # it has text of its own, or the hidden text of OCR
    pictures = page.get_objects([raw.FPDF_PAGEOBJ_IMAGE])
    return sum(_area(picture.get_bounds()) for picture in pictures) > _area(whole) / 2


def _is_in_margin(box: Box, page: Box) -> bool:
    across = (box[0] - page[0]) / (page[2] - page[0])
    up = (box[1] - page[1]) / (page[3] - page[1])
    return min(across, up, 1 - across, 1 - up) < _MARGIN


def _area(box: Box) -> float:
    return (box[2] - box[0]) * (box[3] - box[1])
