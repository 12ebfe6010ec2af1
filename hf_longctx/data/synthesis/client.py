"""Connects to a server that has OpenAI's API. It is sent no credential but the key that the user names."""

import os
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from hf_longctx.messages import InputError

if TYPE_CHECKING:
    from openai import OpenAI

_RETRIES = 10  # the client waits about a minute in all, or as long as the server asks


def connect(url: str, api_key_env: str | None = None) -> "OpenAI":
    """Return a client for the server at `url`, with the key in the environment variable named `api_key_env`.

    Do not copy the client, as `with_options` does: a copy reads the OPENAI_* variables again.
    """
    try:
        import openai
    except ModuleNotFoundError:
        raise InputError('A model behind a server needs the server extra: pip install ".[server]"') from None
    if not _is_address(url):  # without one, the client would choose a server itself
        raise InputError(f"--server takes an address such as http://HOST:PORT/v1, not {url!r}.")
    key = "none" if api_key_env is None else os.environ.get(api_key_env, "").strip()
    if not (key and key.isascii() and key.isprintable()):  # the name is not shown, since it may be the key itself
        raise InputError("--api-key-env takes the name of an environment variable, which must hold the key.")

    # The library turns these into headers when a client is made, and has no option not to.
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("OPENAI_")}
    try:
        client = openai.OpenAI(base_url=url, api_key=key, max_retries=0)
    finally:
        os.environ.update(hidden)

    try:  # so that a wrong address is told at once, and not after all the retries
        client.models.with_raw_response.list()
    except openai.APIConnectionError as error:
        raise InputError(f"No server answers at {url}: {error.__cause__ or error}") from None
    except openai.APIStatusError:  # not every server lists its models
        pass
    client.max_retries = _RETRIES
    return client


def _is_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
