"""Measures how far a server's reply lies from our answer, in nats a token."""

import math
from collections.abc import Collection

from hf_longctx.evaluation.served.reference import Steps
from hf_longctx.evaluation.served.server import Candidate, Reply


def distances(reply: Reply, ours: Steps, control: Collection[int]) -> list[float]:
    """The distance at each step, up to the first at which the two choose different tokens.

    `control` holds the tokens that a server does not show in its text, and at which it may stop.
    """
    found, rest = [], _squeezed(reply.text)
    for index, step in enumerate(ours):
        choice = step[0]
        if "\ufffd" in choice.text:  # a part of a character, which servers join to the next step
            break
        shown = "" if choice.id in control else _squeezed(choice.text)
        if not reply.steps:
            found.append(_shortfall(rest, step, control))
        elif index < len(reply.steps):
            found.append(_difference(reply.steps[index], step))
        if not rest.startswith(shown) or (reply.steps and not _chooses(reply.steps, index, step)):
            break
        rest = rest.removeprefix(shown)
        if not rest and not reply.steps:
            break
    return found


def _difference(theirs: list[Candidate], ours: list[Candidate]) -> float:
    """The difference of the log-probabilities of the server's likeliest tokens, weighted by their probabilities."""
    most = max(candidate.logprob for candidate in theirs)
    weights = [math.exp(candidate.logprob - most) for candidate in theirs]
    gaps = []
    for candidate in theirs:
        match = _match(candidate, ours)
        # A token that is not among ours is at most as likely as our last one.
        gap = abs(candidate.logprob - match.logprob) if match else max(candidate.logprob - ours[-1].logprob, 0)
        gaps.append(gap)
    return sum(weight * gap for weight, gap in zip(weights, gaps)) / sum(weights)


def _shortfall(text: str, ours: list[Candidate], control: Collection[int]) -> float:
    """How much less likely than our choice we find the best token with which the server's text could go on."""
    if ours[0].id in control or not _squeezed(ours[0].text):  # the text cannot show whether it chose this too
        return 0.0
    if text:
        fitting = [token for token in ours if _squeezed(token.text) and text.startswith(_squeezed(token.text))]
    else:
        fitting = [token for token in ours if token.id in control]
    return ours[0].logprob - (fitting[0] if fitting else ours[-1]).logprob


def _chooses(theirs: Steps, index: int, ours: list[Candidate]) -> bool:
    """Whether the server's likeliest token at this step is ours."""
    return index < len(theirs) and _match(max(theirs[index], key=lambda token: token.logprob), ours) is ours[0]


def _match(theirs: Candidate, ours: list[Candidate]) -> Candidate | None:
    """Find a token by its id or else by its text. Servers differ in how they show a space before a word."""
    if theirs.id is not None:
        return next((token for token in ours if token.id == theirs.id), None)
    alike = [token for token in ours if _squeezed(token.text) == _squeezed(theirs.text)]
    return min(alike, key=lambda token: abs(token.logprob - theirs.logprob), default=None)


def _squeezed(text: str) -> str:
    return "".join(text.split())
