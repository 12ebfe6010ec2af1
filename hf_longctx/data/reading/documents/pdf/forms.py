"""Puts among a page's text what was typed onto it: the values of its form, and its boxes of free text."""

import ctypes
from collections.abc import Callable, Iterator

from pypdfium2 import PdfPage, raw

from hf_longctx.data.reading.documents.notation import box
from hf_longctx.data.reading.documents.pdf.glyphs import Box, Glyph

_UNSEEN = raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW


def with_form_values(page: PdfPage, glyphs: list[Glyph]) -> list[Glyph]:
    """Put each value beside the text on its line, which is its label, or else below the text above it."""
    before: dict[int, str] = {}  # what goes before the glyph of each index
    for place, value in sorted(_values(page), key=lambda found: (-round(found[0][3] / 4), found[0][0])):
        index, text = _beside_its_label(glyphs, place, value)
        before[index] = before.get(index, "") + text
    placed = list(glyphs)
    for index in sorted(before, reverse=True):
        placed.insert(index, Glyph(before[index]))
    return placed


def _beside_its_label(glyphs: list[Glyph], place: Box, value: str) -> tuple[int, str]:
    """Return the index at which a value goes, and its text with the white space that sets it apart."""
    left, bottom, _, top = place
    boxes = {index: glyph.box for index, glyph in enumerate(glyphs) if glyph.run}
    on_its_line = [index for index, found in boxes.items() if found[1] < top and bottom < found[3]]
    if to_its_left := [index for index in on_its_line if boxes[index][0] < left]:
        return max(to_its_left, key=lambda index: (boxes[index][0], index)) + 1, f" {value}"
    if on_its_line:
        return min(on_its_line), f"{value} "
    if not (above := [index for index, found in boxes.items() if found[1] >= top]):
        return 0, f"{value}\n"
    nearest = min(above, key=lambda index: abs(boxes[index][0] - left) + 4 * (boxes[index][1] - top))
    return next((at for at in range(nearest, len(glyphs)) if glyphs[at].text == "\n"), len(glyphs)), f"\n{value}"


def _values(page: PdfPage) -> Iterator[tuple[Box, str]]:
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation, place = raw.FPDFPage_GetAnnot(page, index), raw.FS_RECTF()
        raw.FPDFAnnot_GetRect(annotation, place)
        value = "" if raw.FPDFAnnot_GetFlags(annotation) & _UNSEEN else _shown(page, annotation)
        raw.FPDFPage_CloseAnnot(annotation)
        if value.strip():
            yield (place.left, place.bottom, place.right, place.top), "\n".join(value.strip().splitlines())


def _shown(page: PdfPage, annotation: raw.FPDF_ANNOTATION) -> str:
    def stored(key: bytes) -> str:
        return _string(raw.FPDFAnnot_GetStringValue, annotation, key)

    subtype, form = raw.FPDFAnnot_GetSubtype(annotation), page.pdf.formenv
    if subtype == raw.FPDF_ANNOT_FREETEXT:
        return stored(b"Contents")
    if subtype != raw.FPDF_ANNOT_WIDGET:
        return ""
    kind = raw.FPDFAnnot_GetFormFieldType(form, annotation) if form else -1
    if kind < 0:  # a field that belongs to no form, as after pages were copied from one
        return box(stored(b"AS") != "Off") if stored(b"AS") else stored(b"V")
    if kind in (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON):
        return box(stored(b"AS") not in ("", "Off"))
    if kind == raw.FPDF_FORMFIELD_TEXTFIELD:
        if raw.FPDFAnnot_GetFormFieldFlags(form, annotation) & raw.FPDF_FORMFLAG_TEXT_PASSWORD:
            return ""
    elif kind in (raw.FPDF_FORMFIELD_COMBOBOX, raw.FPDF_FORMFIELD_LISTBOX):
        options = range(raw.FPDFAnnot_GetOptionCount(form, annotation))
        if chosen := [option for option in options if raw.FPDFAnnot_IsOptionSelected(form, annotation, option)]:
            return ", ".join(_string(raw.FPDFAnnot_GetOptionLabel, form, annotation, option) for option in chosen)
    return _string(raw.FPDFAnnot_GetFormFieldValue, form, annotation)


def _string(function: Callable[..., int], *arguments: object) -> str:
    """Call one of PDFium's functions that fill a buffer with text: once for its size, and once for the text."""
    size = function(*arguments, None, 0)
    buffer = (raw.FPDF_WCHAR * (size // 2))()
    function(*arguments, buffer, ctypes.sizeof(buffer))
    return bytes(buffer).decode("utf-16-le", errors="replace").rstrip("\0")
