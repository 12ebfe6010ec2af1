"""Writes a checkpoint to a new folder, converted, extended or exported."""

from collections.abc import Callable
from pathlib import Path
from typing import TypedDict

from transformers import PreTrainedTokenizerBase

from hf_longctx.checkpoints.exporting.export import stock_config, to_stock
from hf_longctx.checkpoints.families.family import Fields
from hf_longctx.checkpoints.load import from_checkpoint, read_config
from hf_longctx.checkpoints.output import save, whole_or_empty
from hf_longctx.hub.folder import LICENCES, copy_from_source, copy_measurements, write_card
from hf_longctx.hub.tokenizer import load_tokenizer
from hf_longctx.messages import InputError, logger
from hf_longctx.models.causal_lm import CausalLM
from hf_longctx.models.config import BackboneConfig
from hf_longctx.models.extension import extend_context
from hf_longctx.models.publishing import facts_of
from hf_longctx.outputs.whole import check_unused


class Rewritten(TypedDict):
    output_dir: str
    model_type: str
    parameters: int
    max_length: int | None
    rope_parameters: Fields | None


def rewrite(
    source: str,
    output: Path,
    *,
    tokenizer: str | None = None,
    dtype: str = "auto",
    extension: Fields | None = None,
    stock: bool = False,
    search: Callable[[CausalLM, PreTrainedTokenizerBase], Fields] | None = None,
) -> Rewritten:
    """Save `source` in `output`. Whatever can be checked without the weights is checked before they are read.

    `extension` holds arguments of `extend_context`, and `search` finds more with the model and its tokenizer.
    """
    check_unused(output)
    if output.suffix.lower() == ".gguf":
        raise InputError(f"{output} would be a folder. Export to one, and give that to llama.cpp's converter.")
    config = read_config(source)[1]
    if extension:
        extend_context(config, **extension)
    if stock and isinstance(config, BackboneConfig):
        stock_config(config)
    try:
        vocabulary = load_tokenizer(tokenizer or source)
    except InputError:
        if tokenizer or search:
            raise
        logger.warning(f"{source} has no tokenizer, so none is saved. Name one with --tokenizer.")
        vocabulary = None

    model = from_checkpoint(source, dtype=dtype)
    if extension:
        extend_context(model, **extension | (search(model, vocabulary) if search else {}))
    result = to_stock(model, copy=False) if stock else model
    is_plain = not isinstance(result.config, BackboneConfig)
    facts = facts_of(model) | {"model_type": result.config.model_type, "stock": is_plain}
    length = facts["context_length"]  # None without attention
    with whole_or_empty(output):
        save(result, vocabulary, output, length or 0)
        copy_from_source(source, LICENCES, output)  # an adapter may have its own
        write_card(output, facts | ({} if extension or dtype != "auto" else copy_measurements(Path(source), output)))
    return {
        "output_dir": str(output),
        "model_type": result.config.model_type,
        "parameters": result.num_parameters(),
        "max_length": length,
        "rope_parameters": model.config.rope if model.config.uses_rope else None,
    }
