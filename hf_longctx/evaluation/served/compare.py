"""Decides whether a server runs our model, and if not, names the likely cause."""

from statistics import fmean
from typing import TypedDict

from hf_longctx.evaluation.served.distance import distances
from hf_longctx.evaluation.served.probes import Probe, tokenizer_probe
from hf_longctx.evaluation.served.reference import Reference, Steps
from hf_longctx.evaluation.served.server import RefusedError, Reply, Server
from hf_longctx.messages import InputError, progress

TOLERANCE = 0.3  # nats a token, which weights of 4 bits stay below
_EXACT = 0.01  # below this at every length, no misreading is looked for
_CLEARLY_NEARER = 0.7  # of our distance. Rounding alone brings a server no nearer to a misreading than to our model.
_GROWTH = 4.0  # how many times further off a length may be than the shortest, since rounding is alike at all lengths
_NOISE = 0.1  # and a distance up to this is never taken for growth

CAUSES = {
    "tokenizer": "Its tokenizer differs. Export the model again, and see that no start token is added or left out.",
    "template": "Its chat template differs. Give the server the model's own, or for Ollama the export's Modelfile.",
    "cut": "The prompt was cut or refused. Raise the server's context length to the model's.",
    "extension": "The extension was dropped, in whole or in part. `export --for SERVER` names a method that it reads.",
    "window": "The sliding window is ignored. `export --for SERVER` names a server that applies it.",
    "long": "It differs only on long prompts, so it probably cuts them, or treats distant tokens in another way.",
    "weights": "It differs even on short prompts, so it has other weights, or more rounding than --tolerance allows.",
}


class Row(TypedDict):
    tokens: int
    server_tokens: int | None
    distance: float | None  # None if it was not compared


class ServedReport(TypedDict):
    server: str
    served_name: str
    same: bool
    cause: str | None  # a key of CAUSES
    sentence: str
    compared: str  # "probabilities" or "greedy answers"
    distance: float | None
    rows: list[Row]


def compare_served(reference: Reference, server: Server, tolerance: float = TOLERANCE) -> ServedReport:
    """Ask the server first, so that our model reads nothing if the counts of tokens tell them apart already."""
    probes = reference.probes
    replies, refusal = _ask_all(server, probes)
    cause = _miscounted(reference, server, replies)
    by_probe: list[list[float]] = []
    if cause is None:
        by_probe = _distances(reference, replies, reference.answers())
        cause = _misread(reference, replies, by_probe, tolerance)

    compared = "probabilities" if replies[0].steps else "greedy answers"
    if cause:
        sentence = f"The server does not run this model. {CAUSES[cause]} {refusal}".strip()
    else:
        sentence = f"The server runs this model: its {compared} are ours, up to {len(probes[-1].ids):,} tokens."
    rows = [Row(tokens=len(probe.ids), server_tokens=None, distance=None) for probe in probes]
    for row, reply in zip(rows, replies):
        row["server_tokens"] = reply.prompt_tokens
    for row, steps in zip(rows, by_probe):
        row["distance"] = fmean(steps) if steps else None
    return ServedReport(
        server=server.url,
        served_name=server.name,
        same=cause is None,
        cause=cause,
        sentence=sentence,
        compared=compared,
        distance=_mean(by_probe) if by_probe else None,
        rows=rows,
    )


def _ask_all(server: Server, probes: list[Probe]) -> tuple[list[Reply], str]:
    """The replies up to the first probe that the server refuses, and what it said then."""
    replies: list[Reply] = []
    for probe in progress(probes, "The server's answers", unit="probe", leave=False):
        try:
            replies.append(server.ask(probe))
        except RefusedError as error:
            if not replies:
                raise
            return replies, str(error)
    return replies, ""


def _miscounted(reference: Reference, server: Server, replies: list[Reply]) -> str | None:
    """The cause that the server's counts of tokens show, if any.

    Another template changes every count by the same amount, and a cut prompt has the right count until it is long.
    """
    probes, chat = reference.probes, reference.probes[0].chat
    counted = [(len(probe.ids), reply.prompt_tokens) for probe, reply in zip(probes, replies) if reply.prompt_tokens]
    surplus = [theirs - ours for ours, theirs in counted]
    uncut = max((ours for (ours, _), more in zip(counted, surplus) if more == surplus[0]), default=0)
    odd = tokenizer_probe(reference.tokenizer, chat)
    if len(odd.ids) <= uncut and server.ask(odd).prompt_tokens != len(odd.ids) + surplus[0]:
        return "tokenizer"
    if surplus and surplus[0]:
        return "template" if chat and surplus[1:2] == surplus[:1] else "tokenizer"
    if len(replies) < len(probes) or (surplus and surplus[-1] < -len(probes[-1].ids) // 100):
        return "cut"
    return "tokenizer" if any(surplus) else None


def _misread(reference: Reference, replies: list[Reply], by_probe: list[list[float]], tolerance: float) -> str | None:
    """The cause that the server's answers show, if any."""
    by_length = [_mean(by_probe[index : index + 2]) for index in range(0, len(by_probe), 2)]  # probes come in pairs
    if not any(by_probe):
        raise InputError("The answers to these probes cannot be compared. Give a text of your own with --data.")
    if max(by_length) <= min(_EXACT, tolerance):
        return None
    for cause, changes in reference.misreadings():
        if _mean(_distances(reference, replies, reference.answers(changes))) < _CLEARLY_NEARER * _mean(by_probe):
            return cause
    if max(by_length) > max(_GROWTH * by_length[0], _NOISE if replies[0].steps else tolerance):
        return "long"
    return "weights" if _mean(by_probe) > tolerance else None


def _distances(reference: Reference, replies: list[Reply], answers: list[Steps]) -> list[list[float]]:
    control = {index for index, token in reference.tokenizer.added_tokens_decoder.items() if token.special}
    return [distances(reply, steps, control) for reply, steps in zip(replies, answers)]


def _mean(by_probe: list[list[float]]) -> float:
    """The mean over probes. One that soon took another turn has few steps, and must not count for less."""
    return fmean([fmean(steps) for steps in by_probe if steps] or [0.0])
