"""Writes a checkpoint to a new folder, converted, extended or exported."""

from collections.abc import Callable
from pathlib import Path
from typing import TypedDict

from transformers import PreTrainedTokenizerBase

from hf_longctx.checkpoints.adapters.adapter import bases_of
from hf_longctx.checkpoints.exporting.equal_forms import (
    fold_multipliers_for_mlx,
    name_as_mistral,
    name_for_mlx,
    repeat_rope_for_llama_cpp,
    untie_for_llama_cpp,
)
from hf_longctx.checkpoints.exporting.export import stock_config, to_stock
from hf_longctx.checkpoints.exporting.older_readers import edit_config
from hf_longctx.checkpoints.exporting.servers import check_served, readings
from hf_longctx.checkpoints.families.family import Fields
from hf_longctx.checkpoints.files import find
from hf_longctx.checkpoints.load import from_checkpoint, read_config
from hf_longctx.checkpoints.output import save
from hf_longctx.hub.folder import LICENCES, copy_from_source, copy_measurements, write_card
from hf_longctx.hub.tokenizer import ODD_TEXT, load_tokenizer
from hf_longctx.messages import InputError, logger
from hf_longctx.models.causal_lm import CausalLM
from hf_longctx.models.config import BackboneConfig
from hf_longctx.models.extension import extend_context
from hf_longctx.models.publishing import facts_of
from hf_longctx.outputs.whole import new_folder

# What gives an export the form that one server needs.
_EDITS_OF_WEIGHTS = {"llama.cpp": untie_for_llama_cpp, "mlx": fold_multipliers_for_mlx}
_EDITS_OF_CONFIG = {"llama.cpp": repeat_rope_for_llama_cpp, "mlx": name_for_mlx}


class Rewritten(TypedDict):
    output_dir: str
    model_type: str
    parameters: int
    max_length: int | None
    rope_parameters: Fields | None
    servers: dict[str, str]  # what each does with an export


def rewrite(
    source: str,
    output: Path,
    *,
    tokenizer: str | None = None,
    dtype: str = "auto",
    extension: Fields | None = None,
    stock: bool = False,
    server: str | None = None,
    search: Callable[[CausalLM, PreTrainedTokenizerBase], Fields] | None = None,
) -> Rewritten:
    """Save `source` in `output`. Whatever can be checked without the weights is checked before they are read.

    `extension` holds arguments of `extend_context`, and `search` finds more with the model and its tokenizer.
    With `server`, a model that this server is known to misread is refused.
    """
    if output.suffix.lower() == ".gguf":
        raise InputError(f"{output} would be a folder. Only `export` runs llama.cpp's converter to write a GGUF file.")
    with new_folder(output) as folder:
        _check_config(source, extension, stock, server)
        sources = [source, *bases_of(source, {})]
        vocabulary = _tokenizer([tokenizer] if tokenizer else sources, is_needed=bool(tokenizer or search or server))
        model = from_checkpoint(source, dtype=dtype)
        if extension:
            extend_context(model, **extension | (search(model, vocabulary) if search else {}))

        result = to_stock(model, copy=False) if stock else model
        is_plain = not isinstance(result.config, BackboneConfig)
        servers = readings(model.config, server) if stock else {}
        facts = facts_of(model) | {"model_type": result.config.model_type, "stock": is_plain}
        facts |= {"servers": servers} if servers else {}
        length = facts["context_length"]  # None without attention

        if server in _EDITS_OF_WEIGHTS:
            _EDITS_OF_WEIGHTS[server](result)
        save(result, vocabulary, folder, length or 0)
        if stock:
            edit_config(folder / "config.json", name_as_mistral)
        if server in _EDITS_OF_CONFIG:
            edit_config(folder / "config.json", _EDITS_OF_CONFIG[server])
        if server and vocabulary:
            _check_tokenizer_kept(vocabulary, folder)
        for name in reversed(sources):  # an adapter may have its own
            copy_from_source(name, LICENCES, folder)
        write_card(folder, facts | ({} if extension or dtype != "auto" else copy_measurements(Path(source), folder)))
    return {
        "output_dir": str(output),
        "model_type": result.config.model_type,
        "parameters": result.num_parameters(),
        "max_length": length,
        "rope_parameters": model.config.rope if model.config.uses_rope else None,
        "servers": servers,
    }


def _check_config(source: str, extension: Fields | None, stock: bool, server: str | None) -> None:
    config = read_config(source)[1]
    if extension:
        extend_context(config, **extension)
    if stock and isinstance(config, BackboneConfig):
        stock_config(config)
    if server:
        check_served(config, server)


def _tokenizer(sources: list[str], is_needed: bool) -> PreTrainedTokenizerBase | None:
    """Load the tokenizer of the first source that has one. An adapter may lack its base's."""
    source = next((name for name in sources[:-1] if find(name, "tokenizer_config.json", {})), sources[-1])
    try:
        return load_tokenizer(source)
    except InputError:
        if is_needed:
            raise
    logger.warning(f"{sources[0]} has no tokenizer, so none is saved. Name one with --tokenizer.")
    return None


def _check_tokenizer_kept(tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """Beside the config of some families, transformers builds that family's own tokenizer, whatever the files say."""
    reloaded = load_tokenizer(str(folder))
    if reloaded(ODD_TEXT)["input_ids"] != tokenizer(ODD_TEXT)["input_ids"]:
        raise InputError(
            f"Servers would read this model's tokenizer as a {type(reloaded).__name__}, which splits text in another "
            "way. Serve the folder that you trained with transformers serve."
        )
