"""Gives the verdict on a saved model, and puts it in the model's card."""

import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from transformers import PreTrainedTokenizerBase

from hf_longctx.checkpoints.any_model import revision_of
from hf_longctx.checkpoints.load import from_checkpoint, read_config
from hf_longctx.evaluation.judging import FIRST_LOOK
from hf_longctx.evaluation.quiz.items import load_questions
from hf_longctx.evaluation.quiz.texts import STAND_IN
from hf_longctx.evaluation.reach import find_reach
from hf_longctx.evaluation.reports.files import add_to_card
from hf_longctx.evaluation.verdict import MOST_ROWS, VerdictReport, measure_verdict
from hf_longctx.inference.losses import Document
from hf_longctx.inference.reader import Reader
from hf_longctx.messages import InputError, logger
from hf_longctx.models.extension import as_trained, extension_fields


def verdict_on(
    folder: Path,
    source: str,
    tokenizer: PreTrainedTokenizerBase,
    documents: Iterable[Document],
    names: list[str],
    *,
    samples: int | None = None,
    questions: Sequence[str] = (),
    finds_reach: bool = False,
    device: torch.device,
) -> VerdictReport | None:
    """Compare the model in `folder` with `source`, which it was made from. If that fails, log why and return None.

    `names` name the documents. If these do not fill one row, text that no built-in corpus holds takes their place.
    `samples` is the most rows to read, and `questions` are the paths of the user's own. With `finds_reach`, if both
    state the same length, `source` is measured at the length that it really reads.
    """
    config = as_trained(read_config(source)[1])
    lengths = config.attended_length, read_config(str(folder))[1].context_length
    dtype, longest = "float32" if device.type == "cpu" else "auto", max(lengths)

    def original() -> Reader:
        model = from_checkpoint(source, dtype=dtype, device_map=device)
        model.config.update(extension_fields(config))
        return Reader(model, tokenizer, name="original")

    def final() -> Reader:
        reader = Reader(from_checkpoint(folder, dtype=dtype, device_map=device), tokenizer, name=folder.resolve().name)
        reader.revision = revision_of(str(folder))  # by which `eval compare --card` knows the verdict as this model's
        return reader

    is_enough = any(total >= longest for total in itertools.accumulate(len(row["input_ids"]) for row in documents))
    if not is_enough:
        logger.info(f"There is no held-out text of {longest:,} tokens, so the verdict reads {STAND_IN}.")
    text, data = (documents, names) if is_enough else (None, [STAND_IN])
    items, rows = [item for path in questions for item in load_questions(path)], samples or MOST_ROWS
    logger.info(f"Measuring the verdict on up to {rows} rows of {longest:,} tokens.")
    try:
        if finds_reach and lengths[0] == longest:
            lengths = find_reach(original(), text, longest, min(rows, FIRST_LOOK)), longest
        report = measure_verdict(
            original, final, text, lengths, questions=items, samples=rows, data=[*data, *questions]
        )
    except InputError as error:
        logger.warning(f"The model is saved, but there is no verdict. {error}")
        return None
    add_to_card(folder, [report], report)
    return report
