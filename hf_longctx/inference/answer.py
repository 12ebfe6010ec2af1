"""Asks a model about a long text."""

from collections.abc import Sequence

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from hf_longctx.data.encode import Encoder
from hf_longctx.data.shapes import Asked
from hf_longctx.messages import InputError

Exchange = tuple[str, str]  # a question and its answer

_COUNTED = 1 << 18  # tokens. So many are counted in a moment, and the count tells the user what length to ask for.
# A checkpoint's generation_config.json may set any of these, and each changes which token is chosen.
_GREEDY = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0, "min_length": 0}


def question_prompt(
    encoder: Encoder, text: str, question: str, chat: bool | None = None, earlier: Sequence[Exchange] = ()
) -> list[int]:
    """Build a prompt with the questions after the text, where models heed them best. By default, use any template."""
    chat = bool(encoder.tokenizer.chat_template) if chat is None else chat
    if not (text + question).strip():
        raise InputError("There is neither a text nor a question.")
    if not question:
        return encoder.prompt(text, chat)
    said: list[str] = []  # by the user and the model in turn. Only the first question has the text before it.
    for asked, answer in [*earlier, (question, "")]:
        said += [Asked("" if said else text, asked).prompt(chat), answer.strip()]
    if chat:
        return encoder.chat_prompt(said[:-1])
    return encoder.prompt("\n\n".join(f"{q} {a}".rstrip() for q, a in zip(said[::2], said[1::2])), chat)


def fits(config: PreTrainedConfig, tokens: int) -> bool:
    return config.length_limit is None or tokens <= config.length_limit


def check_fits(config: PreTrainedConfig, tokens: int) -> None:
    if not fits(config, tokens):
        raise _too_long(config, f"The prompt and the answer take up to {tokens:,} tokens")


def check_text(config: PreTrainedConfig, encoder: Encoder, text: str) -> None:
    """Refuse a text that is far too long, without tokenising all of it. `check_fits` tells the size of any other."""
    if config.length_limit is not None:
        most = max(2 * config.length_limit, _COUNTED)
        if len(text) > most and encoder.count(text, most) > most:
            raise _too_long(config, f"The text has more than {most:,} tokens")


def _too_long(config: PreTrainedConfig, cause: str) -> InputError:
    return InputError(
        f"{cause}, but the model reads {config.context_length:,}. "
        "Extend it with --max-length, or choose a --strategy: truncate, compress, summarize or map_reduce."
    )


def stop_tokens(model: PreTrainedModel) -> list[int]:
    """Return the stop tokens of the model's generation config, which may hold one, several or none."""
    stops = model.generation_config.eos_token_id
    return [stops] if isinstance(stops, int) else list(stops or [])


def complete(model: PreTrainedModel, encoder: Encoder, prompt: list[int], most: int, **options: object) -> list[int]:
    """Generate up to `most` tokens. `options` go to `generate`. Without a `temperature` above 0, decoding is greedy."""
    ids, stops = torch.tensor([prompt], device=model.device), stop_tokens(model) + encoder.end
    temperature = options.pop("temperature", 0)
    options |= {"do_sample": True, "temperature": temperature} if temperature else _GREEDY
    options |= {"eos_token_id": stops, "pad_token_id": stops[0]} if stops else {}
    out = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=most, **options)
    return out[0, len(prompt) :].tolist()
