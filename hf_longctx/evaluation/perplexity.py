"""Measures perplexity by position, beside that of the same tokens read in short pieces."""

from collections import Counter
from collections.abc import Iterator, Sequence

from hf_longctx.inference.losses import Document, PositionLosses, Span
from hf_longctx.inference.reader import DEFAULT_LENGTH, UNREAD, DataNames, Reader, Report, UnreadError
from hf_longctx.messages import InputError, progress
from hf_longctx.ops.logprobs import IGNORE


class PerplexityReport(Report):
    length: int
    documents: int
    unread: dict[str, int]
    tokens: int
    cut_tokens: int
    perplexity: float
    short_length: int
    short_perplexity: float | None
    positions: list[Span]
    curve: list[Span]  # the same in narrower spans, for the plot


def measure_perplexity(
    reader: Reader,
    documents: Sequence[Document],
    *,
    length: int | None = None,
    short_length: int = 1024,
    data: DataNames = None,
) -> PerplexityReport:
    """Measure perplexity on the first `length` tokens of each document: by default, as many as the model states.

    The same tokens are predicted again in pieces of `short_length`, or not if that is 0. That shows what an extension
    cost on short text, and whether the long context helps at all. `data` names the documents in the report.
    """
    length = length or reader.context_length or DEFAULT_LENGTH
    if length < 2 or short_length < 0 or short_length in (1, 2):
        raise InputError("length must be at least 2, and short_length 0 or at least 3.")
    whole, short, unread, read, cut = PositionLosses(), PositionLosses(), Counter[str](), 0, 0
    for given in progress(documents, f"Perplexity, {reader.name}", unit="document"):
        ids = [int(token) for token in given["input_ids"][:length]]
        document = {"input_ids": ids, "labels": [int(label) for label in given.get("labels", ids)[:length]]}
        if len(ids) < 2:  # nothing in it is predicted
            continue
        try:
            losses = reader.losses(document)
            pieces = _pieces(document, short_length, reader.encoder.tokenizer.bos_token_id) if short_length else ()
            alone = [(piece, losses if piece is document else reader.losses(piece)) for piece in pieces]
        except UnreadError as error:
            unread[error.reason] += 1
            continue
        whole.add(document, losses)
        for piece, found in alone:
            short.add(piece, found)
        read, cut = read + 1, cut + len(given["input_ids"]) - len(ids)
    if not whole.tokens():
        causes = ", ".join(f"{count:,} are {UNREAD[reason]}" for reason, count in unread.items())
        raise InputError(f"No document was measured at {length:,} tokens: {causes or 'there is no token to predict'}.")
    return {
        **reader.describe("perplexity", data),
        "length": length,
        "documents": read,
        "unread": dict(unread),
        "tokens": whole.tokens(),
        "cut_tokens": cut,
        "perplexity": whole.perplexity(),
        "short_length": short_length,
        "short_perplexity": short.perplexity() if short_length else None,
        "positions": whole.spans(8),
        "curve": whole.spans(32),
    }


def _pieces(document: Document, size: int, start: int | None) -> Iterator[Document]:
    """Cut a document into pieces that overlap by a token, so each label is predicted once. Repeat its start token."""
    ids, labels = document["input_ids"], document["labels"]
    if len(ids) <= size:
        yield document
        return
    lead = ids[:1] if ids[0] == start else []
    step = size - 1 - len(lead)
    for begin in range(0, len(ids) - 1, step):
        head, end = [*lead, ids[begin]] if begin else [ids[0]], begin + step + 1
        yield {"input_ids": [*head, *ids[begin + 1 : end]], "labels": [*[IGNORE] * len(head), *labels[begin + 1 : end]]}
