"""Files as a memory-mapped, cached data set of token ids."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from transformers import PreTrainedTokenizerBase

from hf_longctx.data.read import read_documents
from hf_longctx.messages import InputError

if TYPE_CHECKING:
    from datasets import Dataset


def tokenize_files(files: Sequence[Path], tokenizer: PreTrainedTokenizerBase, text_field: str = "text") -> "Dataset":
    """One row of `input_ids` per document, closed by the end token.

    The spelling of a control token inside a document stays text.
    """
    import datasets

    def documents(versions: tuple[tuple[str, int, int], ...]) -> Iterator[dict[str, str]]:
        found = False
        for name, _, _ in versions:
            for text in read_documents(Path(name), text_field):
                found = True
                yield {"text": text}
        if not found:
            raise InputError(f"There is no text in {files[0]}{' or the other files' if len(files) > 1 else ''}.")

    def encode(texts: list[str]) -> dict[str, list[list[int]]]:
        rows = tokenizer(texts, split_special_tokens=True, return_attention_mask=False, verbose=False)["input_ids"]
        end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        return {"input_ids": [ids if ids[-1:] == end else ids + end for ids in rows]}

    versions = tuple((str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in files)
    try:  # the versions are part of the cache's key, so a changed file is read again
        texts = datasets.Dataset.from_generator(documents, gen_kwargs={"versions": versions}, writer_batch_size=64)
    except datasets.exceptions.DatasetGenerationError as error:
        raise error.__cause__ or error from None
    features = datasets.Features({"input_ids": datasets.List(datasets.Value("int32"))})
    options = {"batched": True, "batch_size": 64, "features": features, "desc": "Tokenising"}
    return texts.map(encode, input_columns="text", remove_columns="text", **options)
