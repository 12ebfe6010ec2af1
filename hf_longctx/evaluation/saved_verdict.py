"""Gives the verdict on a saved model, and puts it in the model's card."""

import itertools
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from transformers import PreTrainedTokenizerBase

from hf_longctx.checkpoints.any_model import revision_of
from hf_longctx.checkpoints.load import from_checkpoint, read_config
from hf_longctx.data.encode import Encoder
from hf_longctx.evaluation.reports.files import add_to_card
from hf_longctx.evaluation.verdict import VerdictReport, measure_verdict
from hf_longctx.inference.losses import Document
from hf_longctx.inference.reader import Reader
from hf_longctx.messages import InputError, logger
from hf_longctx.models.extension import as_trained, extension_fields

# The built-in corpora hold the language reference and the top-level modules, so no run has trained on these by them.
_STAND_IN = "the source of Python's standard packages"
_PACKAGES = ("email", "logging", "http", "asyncio", "urllib", "unittest", "multiprocessing", "importlib", "collections")


def verdict_on(
    folder: Path,
    source: str,
    tokenizer: PreTrainedTokenizerBase,
    documents: Iterable[Document],
    names: list[str],
    *,
    samples: int,
    device: torch.device,
) -> VerdictReport | None:
    """Compare the model in `folder` with `source`, which it was made from. If that fails, log why and return None.

    `names` name the documents. If these do not fill one row, text that no built-in corpus holds takes their place.
    """
    config = as_trained(read_config(source)[1])
    lengths = config.context_length, read_config(str(folder))[1].context_length
    dtype, longest = "float32" if device.type == "cpu" else "auto", max(lengths)

    def original() -> Reader:
        model = from_checkpoint(source, dtype=dtype, device_map=device)
        model.config.update(extension_fields(config))
        return Reader(model, tokenizer, name="original")

    def final() -> Reader:
        reader = Reader(from_checkpoint(folder, dtype=dtype, device_map=device), tokenizer, name=folder.resolve().name)
        reader.revision = revision_of(str(folder))  # by which `eval compare --card` knows the verdict as this model's
        return reader

    if not any(total >= longest for total in itertools.accumulate(len(row["input_ids"]) for row in documents)):
        logger.info(f"There is no held-out text of {longest:,} tokens, so the verdict reads {_STAND_IN}.")
        documents, names = ({"input_ids": ids} for ids in map(Encoder(tokenizer).plain, stand_in_texts())), [_STAND_IN]
    logger.info(f"Measuring the verdict on {samples} rows of {longest:,} tokens.")
    try:
        report = measure_verdict(original, final, documents, lengths, samples=samples, data=names)
    except InputError as error:
        logger.warning(f"The model is saved, but there is no verdict. {error}")
        return None
    add_to_card(folder, [report], report)
    return report


def stand_in_texts() -> Iterator[str]:
    library = Path(sysconfig.get_path("stdlib"))
    return (path.read_text("utf-8") for name in _PACKAGES for path in sorted(library.glob(f"{name}/*.py")))
