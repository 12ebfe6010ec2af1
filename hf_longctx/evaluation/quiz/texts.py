"""Supplies the text in which sources are planted."""

import ast
import itertools
import re
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

from hf_longctx.data.encode import Encoder
from hf_longctx.inference.losses import Document
from hf_longctx.messages import InputError, say_once

# The built-in corpora hold the language reference and the top-level modules, so no run has trained on these by them.
STAND_IN = "the documentation and source of Python's standard packages"
_PACKAGES = ["email", "logging", "http", "asyncio", "urllib", "unittest", "multiprocessing", "importlib", "collections"]
_PACKAGES += ["concurrent", "xml", "xmlrpc", "wsgiref", "json", "html", "curses", "ctypes", "dbm", "tomllib"]
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
_SENTENCES = re.compile(r"[A-Z][\w ,.;:'\"()/-]{80,}\.")


def cut_texts(documents: Iterable[Document], length: int, count: int) -> list[list[int]]:
    """Cut `count` texts of `length` tokens from the documents, laid end to end. The texts overlap if they have to."""
    every = itertools.chain.from_iterable(document["input_ids"] for document in documents)
    tokens = [int(token) for token in itertools.islice(every, length * count)]
    if len(tokens) < length:
        raise InputError(f"The text has {len(tokens):,} tokens, and a row needs {length:,}. Give more text.")
    if len(tokens) < length * count:
        say_once(f"The text has only {len(tokens):,} tokens, so the rows share some of it. Each has its own questions.")
    step = (len(tokens) - length) // max(count - 1, 1)
    return [tokens[number * step :][:length] for number in range(count)]


def stand_in_documents(encoder: Encoder) -> Iterator[Document]:
    return ({"input_ids": encoder.plain(text)} for text in stand_in_texts())


def stand_in_texts() -> Iterator[str]:
    """Text for a user who gives none: the prose of each module's docstrings, and when that runs out, the modules."""
    library = Path(sysconfig.get_path("stdlib"))
    modules = [path for name in _PACKAGES for path in sorted(library.glob(f"{name}/**/*.py"))]
    modules = [path for path in modules if "test" not in path.relative_to(library).parts]
    seen: set[str] = set()
    for path in modules:
        paragraphs = [text for text in dict.fromkeys(_paragraphs(path)) if text not in seen]
        seen.update(paragraphs)
        yield "".join(f"{text}\n\n" for text in paragraphs)
    yield from (path.read_text("utf-8") for path in modules)


def _paragraphs(module: Path) -> Iterator[str]:
    """The paragraphs of a module's docstrings that are plain sentences."""
    for node in ast.walk(ast.parse(module.read_bytes())):
        docstring = ast.get_docstring(node) if isinstance(node, _DOCUMENTED) else None
        paragraphs = (" ".join(text.split()) for text in (docstring or "").split("\n\n"))
        yield from filter(_SENTENCES.fullmatch, paragraphs)
