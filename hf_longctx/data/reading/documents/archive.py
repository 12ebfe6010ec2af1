"""Opens the zip archives that Word files, slides and e-books are."""

import contextlib
import io
import zipfile
import zlib
from collections.abc import Iterator

from lxml import etree

from hf_longctx.messages import InputError

_OFFICE_CONTAINER = bytes.fromhex("d0cf11e0")  # how an encrypted Office file begins, and the older .doc and .ppt
_TEXT_PARTS = (".xml", ".rels", ".xhtml", ".html", ".htm", ".css", ".opf")
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError, NotImplementedError, etree.XMLSyntaxError)
_MOST_UNPACKED = 128 << 20


@contextlib.contextmanager
def opened(content: bytes, kind: str) -> Iterator[zipfile.ZipFile]:
    """Open an archive. Any damage that the block meets in it becomes an `InputError`."""
    if content.startswith(_OFFICE_CONTAINER):
        raise InputError(f"it has a password, or is in an older format. Save a plain {kind} copy.")
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            parts = archive.infolist()
            if any(part.flag_bits & 1 for part in parts):
                raise InputError("it has a password. Save a copy without one.")
            if sum(part.file_size for part in parts if is_text(part.filename)) > _MOST_UNPACKED:
                raise InputError(f"its text unpacks to more than the limit of {_MOST_UNPACKED >> 20} MiB.")
            yield archive
    except InputError:
        raise
    except _DAMAGE as error:
        raise InputError(f"not a whole {kind} file ({str(error).strip()[:200]}).") from None


def is_text(name: str) -> bool:
    return name.lower().endswith(_TEXT_PARTS)


def read_xml(archive: zipfile.ZipFile, name: str) -> etree._Element:
    return etree.fromstring(archive.read(name), etree.XMLParser(resolve_entities=False))
