"""Builds the prompts on which a server and our model are compared."""

from collections.abc import Sequence
from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase

from hf_longctx.hub.tokenizer import ODD_TEXT
from hf_longctx.messages import InputError

STEPS = 8  # tokens that are generated after each prompt
_SHORTEST = 64
_LENGTH_RATIO = 4  # between one length and the next
_MARGIN = 8  # tokens that a server may keep free, or that a seam may add
_OPENING = 12  # tokens at the start of the text, which every other probe repeats at its end
_CHARACTERS_PER_TOKEN = 16  # more than any text needs on average
_ADDED_TOKENS = 4


@dataclass(frozen=True)
class Probe:
    text: str  # a prompt, or with `chat` the user's turn
    chat: bool
    ids: tuple[int, ...]  # what the model is to read


def build_probes(tokenizer: PreTrainedTokenizerBase, texts: Sequence[str], length: int, chat: bool) -> list[Probe]:
    """Build prompts from a short one up to nearly `length` tokens, shortest first.

    They are beginnings of one text, so a cache spares reading it again. Each comes twice: as it is, and followed by
    the text's opening words, which a model can continue only if it sees all the way back.
    """
    room = length - STEPS - _MARGIN - len(_probe(tokenizer, "", chat).ids)
    opening = min(_OPENING, room // 4)
    if opening < 1:
        raise InputError(f"{length:,} tokens are too few for a probe. Choose a greater length.")
    ids = _tokens(tokenizer, texts, room)
    repeat = "\n\n" + _decode(tokenizer, ids[:opening])
    sizes = [room - opening]
    while sizes[0] > _SHORTEST:
        sizes.insert(0, max(sizes[0] // _LENGTH_RATIO, _SHORTEST // 2))
    beginnings = [_decode(tokenizer, ids[:size]) for size in sizes]
    return [_probe(tokenizer, beginning + ending, chat) for beginning in beginnings for ending in ("", repeat)]


def tokenizer_probe(tokenizer: PreTrainedTokenizerBase, chat: bool) -> Probe:
    """A prompt of unusual characters and of the last added tokens, whose number of tokens tells tokenizers apart."""
    added = [token.content for _, token in sorted(tokenizer.added_tokens_decoder.items())]
    return _probe(tokenizer, ODD_TEXT + "".join(added[-_ADDED_TOKENS:]).strip(), chat)


def _probe(tokenizer: PreTrainedTokenizerBase, text: str, chat: bool) -> Probe:
    """Tokenise as a server does, which takes the spelling of a control token for that token."""
    if chat:
        turn = [{"role": "user", "content": text}]
        ids = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_dict=False)
    else:
        ids = tokenizer(text, verbose=False)["input_ids"]
    return Probe(text, chat, tuple(ids))


def _tokens(tokenizer: PreTrainedTokenizerBase, texts: Sequence[str], count: int) -> list[int]:
    """The first tokens of the texts, which are repeated if they are too short."""
    text = "\n\n".join(texts).strip()[: count * _CHARACTERS_PER_TOKEN]
    ids = tokenizer(text + "\n\n", add_special_tokens=False, verbose=False)["input_ids"] if text else []
    if not ids:
        raise InputError("There is no text to build probes from.")
    return (ids * (count // len(ids) + 1))[:count]


def _decode(tokenizer: PreTrainedTokenizerBase, ids: list[int]) -> str:
    """The text of the tokens, without a broken character or white space at its end, which some servers remove."""
    return tokenizer.decode(ids, clean_up_tokenization_spaces=False).rstrip("\ufffd").rstrip()
