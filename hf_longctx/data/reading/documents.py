"""Takes the text out of PDF, Word and HTML files, with the libraries of the `documents` extra."""

import io
import math
import re
import statistics
from importlib.metadata import PackageNotFoundError, version
from typing import TYPE_CHECKING

from hf_longctx.messages import InputError

if TYPE_CHECKING:
    from pypdfium2 import PdfPage

KINDS = (".pdf", ".docx", ".html", ".htm")
INSTALL = 'Install the documents extra: pip install ".[documents]"'
_NO_ESCAPES = {"escape_underscores": False, "escape_asterisks": False}  # a model would learn the backslashes
_OFFICE_CONTAINER = bytes.fromhex("d0cf11e0")  # how an encrypted .docx begins, and the older .doc
_PICTURE = re.compile(r"!\[([^\]]*)\]\(data:[^)]*\)")  # what is left of one that the file holds, with its description


def versions() -> list[str]:
    """Return the versions of the extra's libraries, or nothing if one is not installed."""
    try:
        return [version(name) for name in ("markitdown", "mammoth", "pypdfium2")]
    except PackageNotFoundError:
        return []


def pdf_pages(content: bytes) -> list[str]:
    """Return the text of each page. markitdown is not used for this, since it drops the spaces of some PDFs."""
    import pypdfium2

    try:
        with pypdfium2.PdfDocument(content) as pdf:
            pages = [_page_text(page) for page in pdf]
    except pypdfium2.PdfiumError as error:
        if "password" in str(error):
            raise InputError("it has a password. Save a copy without one.") from None
        raise InputError(f"not a whole PDF. {error}") from None
    if not any(map(str.strip, pages)):
        raise InputError("this PDF holds no text. If it is a scan, run OCR on it first.")
    # PDFium marks a hyphen at the end of a line with \x02 or \ufffe, and joins the word.
    return [re.sub("[\x02\ufffe\r]", "", page).strip() for page in pages]


def _page_text(page: "PdfPage") -> str:
    """Turn a page so that most of its text is upright, and read it. PDFium orders text as the page shows it."""
    from pypdfium2.raw import FPDFText_GetCharAngle

    text = page.get_textpage()
    angles = (math.degrees(FPDFText_GetCharAngle(text, index)) for index in range(0, text.count_chars(), 16))
    upright = statistics.mode([-90 * round(angle / 90) % 360 for angle in angles] or [0])
    if upright != page.get_rotation():
        page.set_rotation(upright)
        text = page.get_textpage()
    # The first call knows more of Unicode, but it runs lines together if they are stored sideways.
    return text.get_text_bounded() if upright == 0 else text.get_text_range()


def markdown(content: bytes, kind: str) -> str:
    """Return a Word or HTML file as Markdown."""
    from markitdown import StreamInfo
    from markitdown.converters import DocxConverter, HtmlConverter

    if content.startswith(_OFFICE_CONTAINER):
        raise InputError("it has a password, or is in Word's older format. Save a plain .docx copy.")
    if kind != ".docx" and content.startswith((b"%PDF-", b"PK\x03\x04")):
        raise InputError(f"not a web page, but a {'PDF' if content[:1] == b'%' else 'Word or zip'} file. Rename it.")
    converter = DocxConverter() if kind == ".docx" else HtmlConverter()
    try:
        text = converter.convert(io.BytesIO(content), StreamInfo(), **_NO_ESCAPES).markdown
    except Exception as error:  # the archive, its XML and their readers each have errors of their own
        raise InputError(f"not a whole {kind} file ({str(error).strip()[:200] or type(error).__name__}).") from None
    return _PICTURE.sub(r"\1", text).strip()
