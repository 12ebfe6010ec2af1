"""Documents from text files, JSONL files and folders of them."""

import json
import sysconfig
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from hf_longctx.messages import InputError, logger

PYTHON_CORPUS = "builtin:python"

_JSON_LINES = (".jsonl", ".ndjson")
_IN_FOLDERS = (".txt", ".text", ".md", ".rst", *_JSON_LINES)
_NOT_TEXT = (".json", ".csv", ".tsv", ".parquet", ".arrow", ".gz", ".zip", ".pdf", ".docx", ".xlsx", ".epub")


def find_files(sources: Iterable[str]) -> list[Path]:
    """The files that the sources name, in a stable order. Nothing is read yet."""
    files: list[Path] = []
    for source in sources:
        path = Path(source).expanduser()
        if source == PYTHON_CORPUS:
            library = Path(sysconfig.get_path("stdlib"))
            files += [library / "pydoc_data" / "topics.py", *sorted(library.glob("[a-z]*.py"))]
        elif path.is_dir():
            files += _in_folder(path)
        elif not path.is_file():
            raise InputError(f"There is no file or folder {source}.")
        elif path.suffix.lower() in _NOT_TEXT:
            raise InputError(f"{source}: {path.suffix} files are not supported. Give plain text or .jsonl.")
        else:
            files.append(path)
    return files


def _in_folder(folder: Path) -> list[Path]:
    visible = [p for p in sorted(folder.rglob("*")) if not any(n.startswith(".") for n in p.relative_to(folder).parts)]
    files = [path for path in visible if path.is_file() and path.suffix.lower() in _IN_FOLDERS]
    if not files:
        raise InputError(f"{folder} holds no file that ends in {', '.join(_IN_FOLDERS)}.")
    others = Counter(p.suffix or "no suffix" for p in visible if p.is_file() and p.suffix.lower() not in _IN_FOLDERS)
    if others:
        logger.warning(f"{folder}: left out files of other kinds: {', '.join(f'{n} {s}' for s, n in others.items())}.")
    return files


def read_documents(path: Path, text_field: str = "text") -> Iterator[str]:
    """A text file is one document, and so is each line of a JSONL file. Blank ones are no documents."""
    if path == Path(sysconfig.get_path("stdlib"), "pydoc_data", "topics.py"):
        from pydoc_data.topics import topics

        yield "\n\n".join(topics.values())  # Python's language reference
        return
    try:
        with path.open(encoding="utf-8-sig") as file:
            if path.suffix.lower() in _JSON_LINES:
                lines = ((f"{path}, line {number}", line) for number, line in enumerate(file, 1) if line.strip())
                texts: Iterable[str] = (_text_of(line, text_field, where) for where, line in lines)
            else:
                texts = [file.read()]
                if any("\0" in text for text in texts):
                    raise InputError(f"{path} holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
            yield from (text for text in texts if text.strip())
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 (byte {error.object[error.start]:#04x}). Save it as UTF-8.") from None


def _text_of(line: str, field: str, where: str) -> str:
    try:
        record = json.loads(line.lstrip("\ufeff"))  # files joined end to end keep their BOMs
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", "too large or too deeply nested")
        raise InputError(f"{where}: not valid JSON ({cause}). Each line must hold one object.") from None
    if not isinstance(record, dict):
        raise InputError(f"{where}: expected an object with a {field!r} field.")
    keys = [field] if field in record else [key for key in record if key.strip().lower() == field.lower()]
    if len(keys) != 1:
        raise InputError(f"{where}: no {field!r} field among {list(record)[:8]}. Name yours with text_field.")
    text = record[keys[0]]
    if not isinstance(text, str):
        raise InputError(f"{where}: {keys[0]!r} must be a string, not {json.dumps(text)[:40]}.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{where}: {keys[0]!r} holds half of a surrogate pair, which is no character.") from None
    return text
