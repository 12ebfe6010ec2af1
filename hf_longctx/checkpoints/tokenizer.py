"""The tokenizer that goes with a checkpoint."""

from transformers import AutoTokenizer, PreTrainedTokenizerBase

from hf_longctx.messages import InputError


def load_tokenizer(source: str) -> PreTrainedTokenizerBase:
    try:
        tokenizer = AutoTokenizer.from_pretrained(source)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"Cannot load a tokenizer from {source}. Name one with --tokenizer.") from error
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # what transformers builds from a config alone
        raise InputError(f"{source} has no tokenizer files. Name a tokenizer with --tokenizer.")
    return tokenizer
