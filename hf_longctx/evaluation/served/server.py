"""Asks a server of OpenAI's API to continue a probe, and reads its reply in any of the dialects that servers speak."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from hf_longctx.data.synthesis.client import connect
from hf_longctx.evaluation.served.probes import STEPS, Probe
from hf_longctx.messages import InputError

_CANDIDATES = 10  # of each step. MLX gives at most 11.
_TIMEOUT = 3600  # seconds. A long prompt on a CPU takes many minutes.
_AS_IN_CHATS: dict[str, object] = {"logprobs": True, "top_logprobs": _CANDIDATES}  # MLX wants this for completions too
_AS_IN_COMPLETIONS: dict[str, object] = {"logprobs": _CANDIDATES}
_OF_THE_PROMPT = (400, 413, 422, 500)  # statuses that may be owed to what was asked


class Candidate(NamedTuple):
    id: int | None  # which only some servers give
    text: str
    logprob: float


@dataclass(frozen=True)
class Reply:
    text: str
    steps: list[list[Candidate]]  # the likeliest tokens at each step, or none if the server gives no probabilities
    prompt_tokens: int | None


class RefusedError(InputError):
    """The server turned a request down."""


class Server:
    """The model `name` of the server at `url`. By default it is the only one there, or the one named as `source` is."""

    def __init__(self, url: str, name: str | None = None, api_key_env: str | None = None, source: str = "") -> None:
        self.url = url
        self._client = connect(url, api_key_env)
        self._client.max_retries = 0  # a refusal is a finding, and a long prompt is too costly to send again
        self._client.timeout = _TIMEOUT
        self.name = name or self._listed_name(source)
        self._asking: dict[str, object] | None = None  # the fields by which it gives probabilities, once they are known

    def ask(self, probe: Probe) -> Reply:
        """Have the server continue the probe greedily. The first probe finds out how to ask it for probabilities."""
        if self._asking is not None:
            return self._request(probe, self._asking)
        for fields in [_AS_IN_CHATS] if probe.chat else [_AS_IN_COMPLETIONS, _AS_IN_CHATS]:
            try:
                reply = self._request(probe, fields)
            except RefusedError:
                continue
            self._asking = fields
            return reply
        self._asking = {}
        return self._request(probe, {})

    def _request(self, probe: Probe, fields: dict[str, object], steps: int = STEPS) -> Reply:
        import openai

        asked = {"model": self.name, "max_tokens": steps, "temperature": 0, **fields}
        asked |= {"messages": [{"role": "user", "content": probe.text}]} if probe.chat else {"prompt": probe.text}
        try:
            body = self._client.post("/chat/completions" if probe.chat else "/completions", body=asked, cast_to=object)
            return _reply(body)
        except openai.APIStatusError as error:
            if error.status_code == 500 and steps > 1:  # llama.cpp fails on an answer that holds a broken character
                return self._request(probe, fields, steps=1)
            kind = RefusedError if error.status_code in _OF_THE_PROMPT else InputError
            cause = error.body.get("message", error.body) if isinstance(error.body, dict) else error.body
            raise kind(f"The server answered with status {error.status_code}: {str(cause)[:300]}") from None
        except openai.APIError as error:
            raise InputError(f"The server at {self.url} failed: {error}") from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise InputError(f"The reply of the server at {self.url} is no completion of OpenAI's API.") from None

    def _listed_name(self, source: str) -> str:
        import openai

        try:
            names = [model.id for model in self._client.models.list()]
        except (openai.APIError, ValueError, AttributeError, TypeError) as error:
            raise InputError(f"The server lists no models ({error}). Name its model with --served-name.") from None
        alike = [name for name in names if Path(name).name == Path(source).name]
        for choices in (names, alike):
            if len(choices) == 1:
                return choices[0]
        raise InputError(f"Name the server's model with --served-name. It lists: {', '.join(names[:12]) or 'none'}.")


def _reply(body: Any) -> Reply:
    choice = body["choices"][0]
    if message := choice.get("message"):
        text = (message.get("reasoning_content") or message.get("reasoning") or "") + (message.get("content") or "")
    else:
        text = choice["text"]
    return Reply(text, _steps(choice.get("logprobs") or {}), (body.get("usage") or {}).get("prompt_tokens"))


def _steps(logprobs: dict[str, Any]) -> list[list[Candidate]]:
    if "content" in logprobs:  # a list of candidates for each step, as in chats
        listed = [step.get("top_logprobs") or [] for step in logprobs["content"] or []]
    else:  # a mapping from text to log-probability for each step
        mappings = logprobs.get("top_logprobs") or []
        listed = [[{"token": text, "logprob": value} for text, value in step.items()] for step in mappings]
    return [[Candidate(c.get("id"), c["token"], _number(c["logprob"])) for c in step] for step in listed if step]


def _number(logprob: float | None) -> float:
    return -1e4 if logprob is None else float(logprob)  # JSON has null for what is not finite
