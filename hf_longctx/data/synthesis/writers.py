"""The models that write questions: one on this machine, or one behind a server with OpenAI's API."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from hf_longctx.messages import InputError
from hf_longctx.outputs.journal import Journal

if TYPE_CHECKING:
    from openai import OpenAI

MOST_TOKENS = 256  # in a reply
MORE_TOKENS = "If a server's model reasons first, add --request-arg max_tokens=4096."
_MOST_FAILURES = 8  # in a row. A server may fail on some passages, but then it fails on all.
_GO_ON = "The replies so far are kept, and the same command goes on from there."


class _NoReplyError(Exception):
    """One request came to nothing. It is not kept in the journal, so a later run makes it again."""


class _CutOffError(_NoReplyError):
    """The reply stopped before its end."""


class ServerWriter:
    """The model `name` of the client's server. `fields` are added to each request, and None removes one."""

    def __init__(self, client: "OpenAI", name: str, journal: Path, fields: Mapping[str, object], workers: int) -> None:
        self.url, self.name, self.workers = str(client.base_url), name, workers
        self._client, self._failures = client, 0
        fields = {"temperature": 0, "max_tokens": MOST_TOKENS, **fields}
        self._fields = {key: value for key, value in fields.items() if value is not None}
        self._journal = Journal(journal, ["whole replies", name, self._fields])

    def reply(self, said: list[str]) -> str | None:
        try:
            text = self._journal.get_or_compute(said, lambda: self._request(said))
        except _NoReplyError as error:
            self._failures += 1
            if self._failures < _MOST_FAILURES:
                return None if isinstance(error, _CutOffError) else ""
            raise InputError(
                f"{_MOST_FAILURES} requests in a row to {self.url} came to nothing. The last one: {error} {_GO_ON}"
            ) from None
        self._failures = 0
        return text

    def _request(self, said: list[str]) -> str:
        import openai

        turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(said)]
        try:
            response = self._client.chat.completions.create(model=self.name, messages=turns, extra_body=self._fields)
        except openai.APIError as error:
            status = getattr(error, "status_code", None)
            cause = (f"status {status}, {error.body or 'no message'}" if status else str(error))[:300].rstrip(".")
            if status in (400, 422, 500):  # these may be owed to the passage
                raise _NoReplyError(f"{cause}.") from None
            raise InputError(f"The server at {self.url} failed: {cause}. {_GO_ON}") from None
        except ValueError:
            raise _NoReplyError("its reply was not JSON.") from None
        try:
            text, ending = response.choices[0].message.content, response.choices[0].finish_reason
        except (AttributeError, IndexError, TypeError):
            raise _NoReplyError("its reply was not a chat completion.") from None
        if ending in ("length", "content_filter", "abort"):
            raise _CutOffError(f"its reply was cut off ({ending}). {MORE_TOKENS}")
        if not isinstance(text, str) or not text.strip():
            raise _NoReplyError(f"its reply was empty. {MORE_TOKENS}")
        return text
