"""Gives the verdict on a saved model, and puts it in the model's card."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from hf_longctx.checkpoints.load import from_checkpoint, read_config
from hf_longctx.data.corpus import texts_of
from hf_longctx.data.encode import Encoder
from hf_longctx.data.sources import PYTHON_CORPUS, as_source
from hf_longctx.evaluation.losses import Document
from hf_longctx.evaluation.reader import Reader, Report
from hf_longctx.evaluation.reports import add_to_card
from hf_longctx.evaluation.verdict import measure_verdict
from hf_longctx.messages import InputError, logger
from hf_longctx.models.extension import CHANGED_FIELDS, as_trained


def verdict_on(
    folder: Path,
    source: str,
    tokenizer: Any,
    documents: Iterable[Document],
    names: list[str],
    *,
    samples: int,
    device: torch.device,
) -> Report | None:
    """Sets the model in `folder` beside `source`, which it was made from. If it cannot be done, the log says why.

    `names` name the documents. If these do not fill one row, the built-in corpus takes their place.
    """
    config = as_trained(read_config(source)[1])
    lengths = config.context_length, read_config(str(folder))[1].context_length
    options: Any = {"dtype": "float32" if device.type == "cpu" else "auto", "device_map": device}

    def original() -> Reader:
        model = from_checkpoint(source, **options)
        model.config.update({name: getattr(config, name) for name in ("extension", *CHANGED_FIELDS)})
        return Reader(model, tokenizer, name="original")

    def final() -> Reader:
        return Reader(from_checkpoint(str(folder), **options), tokenizer, name=folder.resolve().name)

    if not _fills(documents, max(lengths)):
        logger.info(f"There is no held-out text of {max(lengths):,} tokens, so the verdict reads {PYTHON_CORPUS}.")
        documents, names = _stand_in(tokenizer), [PYTHON_CORPUS]
    logger.info(f"Measuring the verdict on {samples} rows of {max(lengths):,} tokens.")
    try:
        report = measure_verdict(original, final, documents, lengths, samples=samples, data=names)
    except InputError as error:
        logger.warning(f"The model is saved, but there is no verdict. {error}")
        return None
    add_to_card(folder, [report], report)
    return report


def _fills(documents: Iterable[Document], length: int) -> bool:
    return any(total >= length for total in itertools.accumulate(len(row["input_ids"]) for row in documents))


def _stand_in(tokenizer: Any) -> Iterator[Document]:
    encoder = Encoder(tokenizer)
    return ({"input_ids": encoder.plain(text)} for text in texts_of(as_source(PYTHON_CORPUS).open()))
