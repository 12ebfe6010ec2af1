"""Reads the records of a file, each with its place in the file.

A faulty record is yielded as an `InputError`, so that it can be skipped. A fault that hides the rest is raised.
"""

import codecs
import contextlib
import csv
import gzip
import itertools
import json
import re
import sysconfig
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from hf_longctx.data.reading import documents
from hf_longctx.messages import InputError, say_once

Record = tuple[str, Any]

MOST_CHARACTERS = 64 << 20  # in a record
MOST_NESTING = 64
_MOST_HELD = 1 << 30  # a JSON file is held whole

LANGUAGE_REFERENCE = Path(sysconfig.get_path("stdlib"), "pydoc_data", "topics.py")
# Prose, tables and compressed data that we cannot read. In a folder each is a faulty record, or its text would be lost.
OTHER_DOCUMENTS = (
    *(".doc", ".docm", ".odt", ".rtf", ".pages", ".ppt", ".pptm", ".ppsx", ".odp"),
    *(".mht", ".mhtml", ".mobi", ".azw3", ".djvu"),
    *(".xls", ".xlsx", ".xlsm", ".ods", ".arrow", ".bz2", ".xz", ".zst"),
)
_ARCHIVES = (".zip", ".tar")  # a folder may hold one beside what was unpacked from it
_MOST_NAMED = 8  # pages, in a message
_SNIFFED_BYTES = 8000  # in which git looks for a NUL, to tell a binary file
_GZIP_ERRORS = (gzip.BadGzipFile, EOFError, zlib.error)
_UNDECODED = re.compile("[\udc80-\udcff]")
_QUOTED = re.compile(r'"[^"]*(?:""[^"]*)+"|""')
_NOT_BLANK = re.compile(r"[^\s\ufeff]")
_TOO_LONG = f"longer than the limit of {MOST_CHARACTERS:,} characters for one record."
_TOO_DEEP = f"nested deeper than the limit of {MOST_NESTING} levels."


class NotedText(dict[str, str]):
    """The record of a text, with a note on what its file held beside it."""

    def __init__(self, text: str, note: str) -> None:
        super().__init__(text=text)
        self.note = note


def kind_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_file(path: Path) -> Iterator[Record]:
    """Read a file by its suffix. A file of an unknown kind, such as source code, is one text."""
    if path == LANGUAGE_REFERENCE:
        from pydoc_data.topics import topics

        yield str(path), {"text": "\n\n".join(topics.values())}
        return
    with _gzip_faults(path):
        yield from READERS.get(kind_of(path), _whole)(path)


def read_text(path: Path) -> str:
    """Return a whole text file, with any line ends as newlines."""
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    return text_of(_all_records(_text, path)[0])


def read_whole(path: Path) -> list[Record]:
    """Read a file of any kind as one text. Any fault of a part of it comes first."""
    return _all_records(_whole, path)


def _all_records(reader: Callable[[Path], Iterator[Record]], path: Path) -> list[Record]:
    try:
        return list(reader(path))
    except _GZIP_ERRORS as error:
        return [(str(path), InputError(f"not a whole gzip file: {error}."))]


@contextlib.contextmanager
def _gzip_faults(path: Path) -> Iterator[None]:
    try:
        yield
    except _GZIP_ERRORS as error:
        raise InputError(f"{path} is not a whole gzip file: {error}.") from None


def text_of(record: Record) -> str:
    """Return the text of a file's only record, or raise its fault."""
    where, value = record
    if isinstance(value, InputError):
        raise InputError(f"{where}: {value}")
    if isinstance(value, NotedText) and value.note:
        say_once(f"{where}: {value.note}.")
    return value["text"]


def _open(path: Path) -> TextIO:
    """Open a text file. Bytes that are not UTF-8 come through as surrogates, so that their line can be named."""
    if path.suffix.lower() == ".gz":
        return gzip.open(path, "rt", encoding="utf-8-sig", errors="surrogateescape")
    return path.open(encoding="utf-8-sig", errors="surrogateescape")


def _encoding_fault(text: str, path: Path, first_line: int = 1) -> Record | None:
    found = None if text.isascii() else _UNDECODED.search(text)
    at = found.start() if found else text.find("\0")
    if at < 0:
        return None
    line, byte = first_line + text.count("\n", 0, at), ord(text[at]) & 0xFF
    cause = f"byte {byte:#04x}" if byte else "a NUL byte, as in UTF-16 or a binary file"
    return f"{path}, line {line}", InputError(f"not UTF-8 text ({cause}). Save the file as UTF-8.")


def _stop_at(fault: Record | None) -> None:
    if fault:
        raise InputError(f"{fault[0]}: {fault[1]}")


def _whole(path: Path) -> Iterator[Record]:
    kind = kind_of(path)
    if kind in (*OTHER_DOCUMENTS, *_ARCHIVES):
        yield str(path), InputError(f"{kind} files are not supported. Save it as one of {', '.join(READERS)}.")
    elif kind in documents.FORMATS:
        yield from _document(path)
    else:
        yield from _text(path)


def _text(path: Path) -> Iterator[Record]:
    with _open(path) as file:
        text = file.read(MOST_CHARACTERS + 1)
    if len(text) > MOST_CHARACTERS:
        yield str(path), InputError(f"{_TOO_LONG} Split it into documents.")
    else:
        yield _encoding_fault(text, path) or (str(path), {"text": text})


def _document(path: Path) -> Iterator[Record]:
    kind = kind_of(path)
    with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
        content = file.read(documents.FORMATS[kind].most_bytes + 1)
    try:
        pages = documents.pages(content, kind)
    except InputError as error:
        yield str(path), error
        return
    if scanned := [str(number) for number, page in enumerate(pages, 1) if page is None]:  # the rest is read if skipped
        numbers = ", ".join(scanned[:_MOST_NAMED]) + " and more" * (len(scanned) > _MOST_NAMED)
        fault = f"pictures take the place of text on {len(scanned):,} of its {len(pages):,} pages."
        yield f"{path}, page {numbers}", InputError(f"{fault} If they are scans, run OCR on it first.")
    text = "\n\n".join(filter(None, pages))
    note = "" if text else f"{path.name} holds no text"
    yield str(path), InputError(_TOO_LONG) if len(text) > MOST_CHARACTERS else NotedText(text, note)


def read_repository(root: Path, files: Iterable[Path]) -> Iterator[Record]:
    """Join text files into one document, in which each follows its path. Binary files are counted.

    A text file that cannot be read is a faulty record, which comes before the document.
    """
    parts, binaries, size = [], [], 0
    for path in files:
        name = path.relative_to(root).as_posix()
        if _is_binary(path):
            binaries.append(name)
            continue
        is_notebook = kind_of(path) == ".ipynb"  # whose pictures are no code
        where, found = _all_records(_document if is_notebook else _text, path)[0]
        if isinstance(found, InputError):
            yield where, found
            continue
        parts.append(f"==> {name} <==\n{found['text'].rstrip()}\n")
        size += len(parts[-1]) + 1
        if size > MOST_CHARACTERS:
            yield str(root), InputError(f"{_TOO_LONG} Give its folders one by one.")
            return
    note = f"{len(binaries):,} files are left out, being binary, such as {binaries[0]}" if binaries else ""
    yield str(root), NotedText("\n".join(parts), note)


def _is_binary(path: Path) -> bool:
    with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
        try:
            start = file.read(_SNIFFED_BYTES)
        except _GZIP_ERRORS:
            return True
    is_utf16 = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return start.startswith(b"%PDF-") or (b"\0" in start and not is_utf16)


def _lines(path: Path) -> Iterator[str]:
    with _open(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MOST_CHARACTERS + 1), ""), 1):
            if len(line) > MOST_CHARACTERS:
                raise InputError(f"{path}, line {number}: {_TOO_LONG}")
            yield line


def parse_json(text: str) -> Any:
    try:
        value = json.loads(text)
    except RecursionError:
        raise InputError(_TOO_DEEP) from None
    except ValueError as error:
        raise InputError(f"not valid JSON ({getattr(error, 'msg', error)}).") from None
    if fault := _limit_fault(value, text):
        raise fault
    return value


def _limit_fault(value: object, text: str) -> InputError | None:
    if len(text) > MOST_CHARACTERS:
        return InputError(_TOO_LONG)
    if text.count("[") + text.count("{") > MOST_NESTING:
        level = [value]
        for _ in range(MOST_NESTING):
            level = [v for x in level if isinstance(x, dict | list) for v in (x.values() if isinstance(x, dict) else x)]
        if any(isinstance(x, dict | list) for x in level):
            return InputError(_TOO_DEEP)
    return None


def _json_lines(path: Path) -> Iterator[Record]:
    for number, line in enumerate(_lines(path), 1):
        if line := line.lstrip("\ufeff").strip():  # files joined end to end keep their BOMs
            yield _encoding_fault(line, path, number) or (f"{path}, line {number}", _json_line(line))


def _json_line(line: str) -> object:
    if line in ("[", "{", "[{"):
        return InputError("not valid JSON, as a line alone. If this is indented JSON, name the file .json.")
    try:
        return parse_json(line)
    except InputError as error:
        return error


def _json(path: Path) -> Iterator[Record]:
    """Read an array of records, or records one after another. They are decoded one by one, to know their lines."""
    with _open(path) as file:
        text = file.read(_MOST_HELD + 1)
    if len(text) > _MOST_HELD:
        raise InputError(f"{path} is longer than the limit of {_MOST_HELD:,} characters for JSON. Save it as JSONL.")
    _stop_at(_encoding_fault(text, path))

    def after(position: int, mark: str = "") -> int:
        """Past any blanks, and `mark` if it is next."""
        position = found.start() if (found := _NOT_BLANK.search(text, position)) else len(text)
        return after(position + 1) if mark and text.startswith(mark, position) else position

    in_array = text.startswith("[", after(0))
    at, counted, line, decoder = after(0, "["), 0, 1, json.JSONDecoder()
    while at < len(text) and not (in_array and text[at] == "]"):
        counted, line = at, line + text.count("\n", counted, at)
        try:
            value, end = decoder.raw_decode(text, at)
        except RecursionError:
            raise InputError(f"{path}, line {line}: {_TOO_DEEP}") from None
        except ValueError as error:
            place, cause = getattr(error, "lineno", line), getattr(error, "msg", error)
            raise InputError(f"{path}, line {place}: not valid JSON ({cause}).") from None
        yield f"{path}, line {line}", _limit_fault(value, text[at:end]) or value
        at = after(end, ",")
    if in_array and (at == len(text) or after(at, "]") < len(text)):
        cause = "the array is not closed" if at == len(text) else "text follows the array"
        raise InputError(f"{path}, line {line + text.count(chr(10), counted, at)}: not valid JSON ({cause}).")


def _table(path: Path) -> Iterator[Record]:
    """Read a CSV or TSV file. Its header line names the columns and shows the separator."""
    lines, skipped, separator = _lines(path), 0, None
    for header in lines:
        if hint := re.fullmatch(r"sep=(.)\n", header):  # as Excel reads it
            separator = hint[1]
        elif header.strip():
            break
        skipped += 1
    else:
        return
    _stop_at(_encoding_fault(header, path, skipped + 1))
    separator = separator or max("\t,;|" if kind_of(path) == ".tsv" else ",;\t|", key=re.sub('".*?"', "", header).count)
    csv.field_size_limit(max(csv.field_size_limit(), MOST_CHARACTERS))
    spaced = 0 < header.count(separator) == header.count(f"{separator} ")  # else a cell's first space is text
    is_plain = separator == "\t" and _quotes_are_text(header, itertools.islice(_lines(path), skipped + 1, None))
    quote, everything = None if is_plain else '"', itertools.chain([header], lines)
    rows = csv.reader(everything, delimiter=separator, quotechar=quote, skipinitialspace=spaced, strict=True)
    line = skipped + 1
    try:
        names = next(rows)
        if repeated := [name for name in names if name.strip() and names.count(name) > 1]:
            raise InputError(f"{path}, line {line}: the column {repeated[0]!r} is there twice.")
        line = skipped + rows.line_num + 1
        for cells in rows:
            where, text = f"{path}, line {line}", "".join(cells)
            if text.strip() and (len(cells) < len([n for n in names if n.strip()]) or "".join(cells[len(names) :])):
                fault = f"{len(cells)} cells under {len(names)} columns. Quote any cell that holds {separator!r}."
                yield where, InputError(fault)
            elif text.strip():
                yield _encoding_fault(text, path, line) or (where, dict(zip(names, cells)))
            line = skipped + rows.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: not valid CSV ({error}).") from None


def _quotes_are_text(header: str, lines: Iterator[str]) -> bool:
    """Whether a table with tabs is plain, as `paste` writes it, and not quoted, as pandas and Excel write it.

    In a plain one, every line is a whole record, and some cell begins with a quotation mark that no writer put there:
    they quote a cell without a tab or a line end only if it holds a quotation mark, which they double.
    """
    tabs, stray = header.count("\t"), False
    if not tabs or header.startswith('"'):
        return False
    for line in lines:
        if line.strip() and line.count("\t") != tabs:
            return False
        stray = stray or any(
            cell.startswith('"') and not _QUOTED.fullmatch(cell) for cell in line.rstrip("\n").split("\t")
        )
    return stray


def _parquet(path: Path) -> Iterator[Record]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        rows = (without_fillers(row) for batch in pq.ParquetFile(path).iter_batches(64) for row in batch.to_pylist())
        yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
    except (pa.ArrowException, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not a whole Parquet file: {error}") from None


def without_fillers(value: object, is_row: bool = True) -> object:
    """Drop the nulls inside a row's objects. Arrow gives every object the keys of all the others in its column."""
    if isinstance(value, dict):
        return {key: without_fillers(part, False) for key, part in value.items() if is_row or part is not None}
    if isinstance(value, list) and any(isinstance(part, dict | list) for part in value):
        return [without_fillers(part, False) for part in value]
    return value


READERS: dict[str, Callable[[Path], Iterator[Record]]] = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), _text),
    **dict.fromkeys((".jsonl", ".ndjson"), _json_lines),
    **dict.fromkeys((".csv", ".tsv"), _table),
    **dict.fromkeys(documents.FORMATS, _document),
    ".json": _json,
    ".parquet": _parquet,
}
