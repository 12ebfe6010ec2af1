"""Reads an Office file with anydoc, which knows its numbering, fields, notes, formulas and merged cells.

What anydoc would misread is mended in the file's XML first. Its result is written as HTML, and read as a web page is.
"""

import html
import io
import zipfile
from collections.abc import Iterable, Mapping
from typing import Literal

import anydoc
import turbohtml
from lxml import etree

from hf_longctx.data.reading.documents import web
from hf_longctx.data.reading.documents.archive import is_text
from hf_longctx.data.reading.documents.notation import box, numeral
from hf_longctx.messages import InputError

# anydoc does not tell raised or lowered text from other text, so noncharacters carry that through it.
_MARKS = {"<sup>": "\ufde0", "</sup>": "\ufde1", "<sub>": "\ufde2", "</sub>": "\ufde3"}
_NUMERALS = {"decimal": "1", "lower_alpha": "a", "upper_alpha": "A", "lower_roman": "i", "upper_roman": "I"}


def shifted(text: str, tag: Literal["sup", "sub"]) -> str:
    """Mark a run's text as raised or lowered."""
    return _MARKS[f"<{tag}>"] + text + _MARKS[f"</{tag}>"]


def markdown(archive: zipfile.ZipFile, mended: Mapping[str, etree._Element], kind: Literal["docx", "pptx"]) -> str:
    """Read the archive, with the parts in `mended` in place of its own."""
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as copy:
        for name in dict.fromkeys(filter(is_text, archive.namelist())):
            copy.writestr(name, etree.tostring(mended[name]) if name in mended else archive.read(name))
    try:
        document = anydoc.to_document(packed.getvalue(), kind)
    except anydoc.ConvertError as error:
        raise InputError(f"not a whole .{kind} file ({str(error).strip()[:200]}).") from None

    writer = _HtmlWriter({note.id: number for number, note in enumerate(document.notes, 1)})
    notes = (writer.labelled(f"[^{writer.notes[note.id]}]:", note.blocks) for note in document.notes)
    page = writer.blocks(document.blocks) + "".join(notes)
    for tag, mark in _MARKS.items():
        page = page.replace(mark, tag)
    for tag in ("sup", "sub", "s"):  # Word divides even one number into several runs
        page = page.replace(f"</{tag}><{tag}>", "")
    return web.markdown(turbohtml.parse(page, positions=False))


class _HtmlWriter:
    """Writes anydoc's blocks as HTML. Its own Markdown has escapes and the targets of links."""

    def __init__(self, notes: Mapping[str, int]) -> None:
        self.notes = notes  # each note's number, by its id

    def blocks(self, blocks: Iterable[anydoc.Block]) -> str:
        return "".join(map(self._block, blocks))

    def labelled(self, label: str, blocks: list[anydoc.Block]) -> str:
        """Write blocks with a label at the start of the first."""
        if blocks and blocks[0].kind == "paragraph":
            return f"<p>{html.escape(label)} {self._inlines(blocks[0].content)}</p>{self.blocks(blocks[1:])}"
        return f"<p>{html.escape(label)}</p>{self.blocks(blocks)}"

    def _block(self, block: anydoc.Block) -> str:
        if block.list:
            return self._list(block.list)
        if block.table:
            return self._table(block.table)
        if block.kind == "block_quote":
            return f"<blockquote>{self.blocks(block.blocks or [])}</blockquote>"
        if block.kind == "code_block":
            return f"<pre>{html.escape(block.text or '')}</pre>"
        if block.kind == "math":
            return f"<p>$${html.escape(block.text or '')}$$</p>"
        tag = f"h{block.level}" if block.kind == "heading" else "p"
        return f"<{tag}>{self._inlines(block.content)}</{tag}>"

    def _list(self, listing: anydoc.List) -> str:
        if listing.marker == "bullet":
            return "<ul>" + "".join(f"<li>{self.blocks(item.blocks)}</li>" for item in listing.items) + "</ul>"
        written = []
        for number, item in enumerate(listing.items, listing.start):
            label = item.marker_label or f"{numeral(number, _NUMERALS[listing.marker])}."
            written.append(self.labelled(label, item.blocks))
        return "".join(written)

    def _table(self, table: anydoc.Table) -> str:
        """A place that a merged cell covers is written as an empty cell."""
        rows = [[self.blocks(slot.cell.blocks) if slot.cell else "" for slot in row] for row in table.grid]
        return "<table>" + "".join("<tr><td>" + "<td>".join(row) for row in rows) + "</table>"

    def _inlines(self, inlines: Iterable[anydoc.Inline] | None) -> str:
        return "".join(map(self._inline, inlines or []))

    def _inline(self, inline: anydoc.Inline) -> str:
        text = html.escape(inline.text or "")
        match inline.kind:
            case "link":
                return self._inlines(inline.content)
            case "note_ref":
                return f"[^{self.notes.get(inline.note_id or '', '')}]"
            case "line_break":
                return "<br>"
            case "checkbox":
                return box(bool(inline.checked))
            case "math":
                return f"${text}$"
        return f"<s>{text}</s>" if inline.style and inline.style.strike else text
