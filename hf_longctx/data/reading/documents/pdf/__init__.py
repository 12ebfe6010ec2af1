"""Reads a PDF with PDFium, which finds its characters and their order. A PDF stores only what is drawn where."""

import re
from collections.abc import Container

import pypdfium2

from hf_longctx.data.reading.documents.pdf.forms import with_form_values
from hf_longctx.data.reading.documents.pdf.glyphs import LINE_END_HYPHEN, visible_glyphs
from hf_longctx.data.reading.documents.pdf.scans import is_scanned
from hf_longctx.data.reading.documents.pdf.spelling import spell
from hf_longctx.messages import InputError

_BROKEN_WORD = re.compile(rf"(?<![\w-])([\w-]*+){LINE_END_HYPHEN}(?=([\w-]*))")
_SHORTEST_WORD = 4  # of a compound. Shorter ones, such as "in" and "be", are common syllables too.


def read(content: bytes) -> list[str | None]:
    try:
        with pypdfium2.PdfDocument(content) as pdf:
            if pdf.get_formtype() == pypdfium2.raw.FORMTYPE_XFA_FULL:
                raise InputError("this PDF is an XFA form, whose pages hold no text. Print it to a plain PDF.")
            pdf.init_forms()
            pages = [_page_text(page) for page in pdf]
    except pypdfium2.PdfiumError as error:
        if "password" in str(error):
            raise InputError("it has a password. Save a copy without one.") from None
        raise InputError(f"not a whole PDF. {error}") from None
    if not any(pages):
        raise InputError("this PDF holds no text. If it is a scan, run OCR on it first.")
    whole = re.sub(rf"(?<![\w-])[\w-]*+{LINE_END_HYPHEN}[\w-]*", " ", " ".join(filter(None, pages)))
    words = set(re.findall(r"\w+(?:-\w+)*", whole.lower()))
    return [page and _BROKEN_WORD.sub(lambda m: m[1] + "-" * _has_hyphen(m[1], m[2], words), page) for page in pages]


def _page_text(page: pypdfium2.PdfPage) -> str | None:
    glyphs = with_form_values(page, visible_glyphs(page))
    text = None if is_scanned(page, glyphs) else spell(glyphs)
    page.close()
    return text


def _has_hyphen(first: str, second: str, words: Container[str]) -> bool:
    """Whether a word that a line's end divides has a hyphen of its own. `words` are the document's whole ones."""
    if f"{first}-{second}".lower() in words:
        return True
    if (first + second).lower() in words:
        return False
    if not (first[-1:].isalpha() and second[:1].islower()):  # as in Jean-Paul and COVID-19
        return not (first + second).isupper() or not (first + second).isalpha()
    if "-" in first + second or (len(first) > 1 and first.isupper()):  # as in up-to-date and EU-wide
        return True
    return all(len(half) >= _SHORTEST_WORD and half.lower() in words for half in (first, second))
