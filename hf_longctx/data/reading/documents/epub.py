"""Reads an e-book: its chapters are web pages, which its spine puts in order."""

import posixpath
import re
import zipfile
from urllib.parse import unquote

import turbohtml

from hf_longctx.data.reading.documents import web
from hf_longctx.data.reading.documents.archive import opened, read_xml
from hf_longctx.messages import InputError

# XHTML may close any element in its first tag, where HTML would leave it open: <title/> would swallow a chapter.
_SELF_CLOSED = re.compile(rb"<(?!br\b)([a-zA-Z][\w:-]*+)((?:\s[^<>]*)?)/>")
_LOCKS = "META-INF/encryption.xml"


def read(content: bytes) -> list[str]:
    with opened(content, ".epub") as book:
        names = _chapters(book)
        locks = read_xml(book, _LOCKS).iterfind(".//{*}CipherReference") if _LOCKS in book.namelist() else []
        if {unquote(lock.get("URI", "")) for lock in locks} & set(names):  # fonts alone are often locked
            raise InputError("its text is locked by DRM.")
        return ["\n\n".join(filter(None, (_chapter(book, name) for name in names)))]


def _chapters(book: zipfile.ZipFile) -> list[str]:
    """The names of the chapters' files, in reading order."""
    rootfile = read_xml(book, "META-INF/container.xml").find(".//{*}rootfile")
    name = "" if rootfile is None else rootfile.get("full-path", "")
    package = read_xml(book, name)
    items = {item.get("id"): item for item in package.iterfind(".//{*}item")}
    spine = (items[entry.get("idref")] for entry in package.iterfind(".//{*}itemref"))
    pages = (item for item in spine if re.search("html|svg", item.get("media-type", "html")))
    return list(dict.fromkeys(_beside(name, item.get("href", "")) for item in pages))


def _chapter(book: zipfile.ZipFile, name: str) -> str:
    markup = _SELF_CLOSED.sub(rb"<\1\2></\1>", book.read(name))
    page = turbohtml.parse(markup, encoding="utf-8", positions=False)
    for link in page.select("link[rel~=stylesheet]"):
        if (sheet := _beside(name, link.attr("href") or "")) in book.namelist():
            style = turbohtml.Element("style")
            style.text = book.read(sheet).decode("utf-8-sig", errors="replace")
            link.replace_with(style)
    return web.markdown(page)


def _beside(name: str, link: str) -> str:
    """The name of the file to which a link in the file `name` leads."""
    return posixpath.normpath(posixpath.join(posixpath.dirname(name), unquote(link)))
