"""Writes Ollama's Modelfile. Without one, Ollama picks a context length and a chat template of its own."""

import json

import jinja2
from transformers import PreTrainedTokenizerBase

from hf_longctx.messages import InputError

_UNSTATED_LENGTH = 16384  # for a recurrent model, which has no limit
_MARK = "\ue000"  # stands for a message's text, and is in no template

# Ollama's templates are in Go's language, and this one lays out any chat of plain turns.
_CHAT = (
    "{{ if .System }}%(before_system)s{{ .System }}%(after_system)s{{ else }}%(opening)s{{ end }}"
    "{{ range $i, $message := .Messages }}"
    '{{ if eq .Role "user" }}{{ .Content }}'
    "{{ if eq (len (slice $.Messages $i)) 1 }}%(closing)s{{ else }}%(after_user)s{{ end }}"
    '{{ else if eq .Role "assistant" }}{{ .Content }}%(after_assistant)s{{ end }}'
    "{{ end }}"
)


def modelfile(gguf_name: str, length: int | None, tokenizer: PreTrainedTokenizerBase, stops: list[int]) -> str:
    if not _is_quotable(gguf_name):
        raise InputError(f"A Modelfile cannot name the file {gguf_name!r}. Choose a plainer name.")
    template = _go_template(tokenizer) if tokenizer.chat_template else "{{ .Prompt }}"
    lines = [f'FROM "./{gguf_name}"', f"PARAMETER num_ctx {length or _UNSTATED_LENGTH}"]
    lines += [f'PARAMETER stop "{text}"' for text in tokenizer.convert_ids_to_tokens(stops) if _is_quotable(text)]
    return "\n".join([*lines, f'TEMPLATE """{template}"""', ""])


def _go_template(tokenizer: PreTrainedTokenizerBase) -> str:
    """Build the template from the text that the model's own puts around the messages."""
    opening, after_user, after_assistant, closing = _around(tokenizer, "user", "assistant", "user")
    try:
        before_system, after_system, _ = _around(tokenizer, "system", "user")
    except InputError:  # it has no system turn, so that text leads the user's
        before_system, after_system = opening, "\n\n"
    if tokenizer("")["input_ids"][:1] == [tokenizer.bos_token_id]:  # Ollama then adds the start token itself
        opening, before_system = (text.removeprefix(tokenizer.bos_token) for text in (opening, before_system))
    pieces = {"before_system": before_system, "after_system": after_system, "opening": opening}
    pieces |= {"after_user": after_user, "after_assistant": after_assistant, "closing": closing}
    return _CHAT % {name: _literal(text) for name, text in pieces.items()}


def _around(tokenizer: PreTrainedTokenizerBase, *roles: str) -> list[str]:
    """What the chat template writes before, between and after messages of these roles, when it asks for an answer."""
    messages = [{"role": role, "content": _MARK} for role in roles]
    try:
        pieces = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True).split(_MARK)
    except jinja2.TemplateError as error:
        raise InputError(f"The chat template takes no plain chat, so it has no form for Ollama: {error}") from None
    if len(pieces) != len(roles) + 1:
        raise InputError("This chat template leaves out or repeats a message, so it has no form for Ollama.")
    return pieces


def _literal(text: str) -> str:
    """Write text as a string of Go's, in which neither braces nor quotes mean anything to Ollama."""
    escaped = [json.dumps(part, ensure_ascii=False)[1:-1] for part in text.split('"')]
    return '{{ "' + r"\u0022".join(escaped) + '" }}'


def _is_quotable(text: str | None) -> bool:
    return text is not None and text.isprintable() and '"' not in text
