"""The tokenizer that goes with a checkpoint."""

import contextlib
from pathlib import Path

from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase
from transformers.models.auto.tokenization_auto import get_tokenizer_config

from hf_longctx.hub.folder import copy_from_source, read_json
from hf_longctx.messages import InputError
from hf_longctx.outputs.whole import write_json

ODD_TEXT = "It's 12345.67 km,\tnaïve 東京 Привет 🙂!\n\n    x_1 = f(2)"  # on which tokenizers tend to disagree
_SENTENCEPIECE = "tokenizer.model"  # llama.cpp's converter needs it


def load_tokenizer(source: str, revision: str | None = None) -> PreTrainedTokenizerBase:
    try:
        tokenizer = AutoTokenizer.from_pretrained(source, revision=revision, trust_remote_code=False)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"Cannot load a tokenizer from {source}. Name one with --tokenizer.") from error
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # what transformers builds from a config alone
        raise InputError(f"{source} has no tokenizer files. Name a tokenizer with --tokenizer.")
    return tokenizer


def save_tokenizer(tokenizer: PreTrainedTokenizerBase, folder: Path, length: int) -> None:
    """Save the tokenizer in a form that transformers 4 and llama.cpp's converter read too.

    It gets the model's `length`, or `truncation=True` would go on cutting at the old one.
    """
    tokenizer.model_max_length = max(tokenizer.model_max_length, length)
    tokenizer.save_pretrained(folder)
    copy_from_source(tokenizer.name_or_path, (_SENTENCEPIECE,), folder)

    settings = read_json(folder / "tokenizer_config.json")
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = _older_class(tokenizer.name_or_path)
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if (folder / _SENTENCEPIECE).is_file():  # the converter then passes over the added tokens in tokenizer.json
        added = tokenizer.added_tokens_decoder.items()
        settings["added_tokens_decoder"] = {index: token.__getstate__() for index, token in added}
    write_json(folder / "tokenizer_config.json", settings)


def _older_class(source: str) -> str:
    """Name the class of a tokenizer that transformers 5 reads from tokenizer.json alone.

    The converter tells Phi-4 from Phi-3 by the name that its source states. Any other source's name is not kept, since
    transformers may have set it aside as wrong, and would believe it again beside a config of another model_type.
    """
    with contextlib.suppress(OSError):
        if source and PreTrainedConfig.get_config_dict(source)[0].get("model_type") in ("phi3", "phimoe"):
            stated = get_tokenizer_config(source).get("tokenizer_class", "")
            if stated.startswith("GPT2Tokenizer"):
                return "GPT2Tokenizer"
    return "PreTrainedTokenizerFast"
