"""Builds small documents in memory, and reads them."""

import io
import zipfile

import pytest

from hf_longctx.data.reading import documents

needs_extra = pytest.mark.skipif(not documents.versions(), reason="needs the documents extra")


def shown(content, kind):
    return "\n\n".join(documents.pages(content.encode() if isinstance(content, str) else content, kind))


def archive(parts):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as file:
        for name, text in parts.items():
            file.writestr(name, text)
    return packed.getvalue()


def table(*rows):
    """A table as it is read. Each row is a text with a comma between its cells."""
    lines = [" ".join(f"| {row.replace(',', ' | ')} |".split()) for row in rows]
    return "\n".join([lines[0], "|" + " --- |" * len(rows[0].split(",")), *lines[1:]])
