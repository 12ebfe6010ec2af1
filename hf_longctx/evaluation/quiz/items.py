"""Reads the user's own questions, from our records or from SQuAD's layout."""

import os
from collections.abc import Iterator
from typing import NamedTuple

from hf_longctx.data.chats.turns import as_list, as_text, fields_of
from hf_longctx.data.reading.sources import Source, as_source
from hf_longctx.data.shapes import follow
from hf_longctx.evaluation.longbench.records import text_list
from hf_longctx.messages import InputError, say_once

FIELDS = {"context": ("context",), "question": ("question", "input"), "answer": ("answer", "answers")}
_NESTS = ("data", "paragraphs", "qas")  # in SQuAD, a file holds articles, which hold paragraphs, which hold questions
Fields = dict[str, object]


class Item(NamedTuple):
    where: str
    context: str
    question: str
    answers: list[str]  # any of them is right


def load_questions(source: str | os.PathLike, columns: dict[str, str] | None = None) -> list[Item]:
    """Read the questions of a file, a folder or a Hub data set. `columns` maps our names of fields to yours."""
    return _read(as_source(source, columns or {}).open())


def _read(source: Source) -> list[Item]:
    """Read records with a context, a question, and an answer or several. LongBench's names for them work too."""
    items, unanswerable = [], 0
    for where, record in source.records():
        try:
            if isinstance(record, InputError):
                raise record
            for fields in _flattened(fields_of(record, "a record")):
                if fields.get("is_impossible") is True:
                    unanswerable += 1
                else:
                    items.append(_item(where, fields, source))
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
    if unanswerable:
        say_once(f"{source}: {unanswerable:,} questions are marked as having no answer, so they are not asked.")
    if not items:
        raise InputError(f"{source} holds no questions.")
    return items


def _flattened(fields: Fields) -> Iterator[Fields]:
    """One record for each question in SQuAD's nesting, with the fields of all that holds it."""
    nest = next((name for name in _NESTS if isinstance(fields.get(name), list)), None)
    if nest is None or "question" in fields:
        yield fields
        return
    outer = {name: value for name, value in fields.items() if name != nest}
    for inner in as_list(fields[nest], nest):
        yield from _flattened(outer | fields_of(inner, f"an entry of {nest}"))


def _item(where: str, fields: Fields, source: Source) -> Item:
    context, question, answer = (_field(fields, name, source) for name in FIELDS)
    answers = [text for text in dict.fromkeys(text_list(_without_places(answer), "answer")) if text.strip()]
    item = Item(where, as_text(context, "context"), as_text(question, "question"), answers)
    if not (item.question.strip() and answers):
        raise InputError("the question or its answer is empty.")
    return item


def _without_places(answer: object) -> object:
    """SQuAD gives each answer as its text and its place."""
    if isinstance(answer, list):
        return [_without_places(part) for part in answer]
    return fields_of(answer, "an answer").get("text", answer) if isinstance(answer, dict) else answer


def _field(fields: Fields, name: str, source: Source) -> object:
    paths = [source.columns[name].strip().lower()] if name in source.columns else FIELDS[name]
    for path in paths:
        if (value := follow(fields, path)) is not None:
            return value
    raise InputError(f"there is no field {paths[0]!r} among {list(fields)[:8]}. Name yours with --column {name}=YOURS.")
