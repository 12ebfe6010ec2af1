"""Takes out of a document the text that a person sees in it.

Libraries parse the files. The modules here mend what those would misread, and are imported only when they are used.
"""

import importlib
from importlib.metadata import PackageNotFoundError, version
from typing import NamedTuple

from hf_longctx.messages import InputError

INSTALL = 'Install the documents extra: pip install ".[documents]"'
_LIBRARIES = ("firecrawl-anydoc", "lxml", "pypdfium2", "turbohtml")


class Format(NamedTuple):
    module: str  # its `read` takes the file's bytes, and returns the text of each page, or of the whole
    most_bytes: int = 1 << 30
    needs_extra: bool = True


FORMATS = {
    ".pdf": Format("pdf"),
    ".docx": Format("word"),
    ".pptx": Format("slides"),
    ".epub": Format("epub"),
    **dict.fromkeys((".html", ".htm", ".xhtml"), Format("web", most_bytes=64 << 20)),
    ".ipynb": Format("notebook", needs_extra=False),
}


def versions() -> list[str]:
    """Return the versions of the extra's libraries, or nothing if one is not installed."""
    try:
        return [version(name) for name in _LIBRARIES]
    except PackageNotFoundError:
        return []


def lacks_extra(kind: str) -> bool:
    """Whether files with this suffix need libraries that are not installed."""
    return kind in FORMATS and FORMATS[kind].needs_extra and not versions()


def pages(content: bytes, kind: str) -> list[str | None]:
    """Return the text of each page of a PDF, or the whole text of another document. A scanned page gives None."""
    if len(content) > FORMATS[kind].most_bytes:
        raise InputError(f"larger than the limit of {FORMATS[kind].most_bytes >> 20:,} MiB for a {kind} file.")
    try:
        return importlib.import_module(f"{__name__}.{FORMATS[kind].module}").read(content)
    except RecursionError:
        raise InputError("its parts are nested too deeply to be read.") from None
