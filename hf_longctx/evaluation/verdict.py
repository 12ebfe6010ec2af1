"""The verdict on an extension: the original model at its own length beside the final one at the new length."""

from collections.abc import Callable, Iterable
from typing import Any

from hf_longctx.evaluation.losses import Document
from hf_longctx.evaluation.quiz import Size
from hf_longctx.evaluation.reader import UNREAD, Reader, Report
from hf_longctx.evaluation.recall import KINDS, cut_texts, recall_at
from hf_longctx.messages import InputError

# What the final model must keep. Facts are few and all-or-nothing, so their share is allowed to vary most.
LEAST_SHARE = {"facts": 0.75, "passages": 0.85}
MOST_RISE = 0.05  # in perplexity, on short text and at the end of a long one
SHORT = 2048
_WORTH_KEEPING = 20  # percent. Below it, the original has no recall to compare with.


def measure_verdict(
    original: Callable[[], Reader],
    final: Callable[[], Reader],
    documents: Iterable[Document],
    lengths: tuple[int, int],
    *,
    samples: int = 4,
    seed: int = 0,
    data: Any = None,
) -> Report:
    """`lengths` are the original's and the final model's. Each reader is asked for in turn, so one is held at a time.

    Both are asked the same facts, in texts that end with the same tokens.
    """
    own, new = lengths
    texts, short = cut_texts(documents, max(lengths), samples), min(own, SHORT)
    size = Size.fitting(short)

    def measure(reader: Reader, length: int) -> Report:
        near = recall_at(reader, texts, short, size, seed, whole_text=True)
        far = near if length == short else recall_at(reader, texts, length, size, seed)
        for reason in near["unread"] | far["unread"]:
            raise InputError(f"A row of {length:,} tokens is {UNREAD[reason]}.")
        return far | {"short_perplexity": near["perplexity"]}

    before = measure(original(), own)
    reader = final()
    after = measure(reader, new)
    runs = (getattr(reader.model.config, "history", None) or {}).get("runs", [])
    worked, sentence = judge(before, after, any(run["settings"].get("objective") == "recall" for run in runs))
    return reader.describe("verdict", data, seed) | {
        "worked": worked,
        "sentence": sentence,
        "samples": samples,
        "short_length": short,
        "original": before,
        "final": after,
    }


def judge(before: Report, after: Report, trained_to_recall: bool) -> tuple[bool | None, str]:
    """Whether the extension worked, or None if that cannot be told, and one sentence that says so."""
    new, own = f"{after['length']:,} tokens", f"{before['length']:,}"
    scores = {kind: (before[kind]["score"], after[kind]["score"]) for kind in KINDS}
    comparable = {kind: pair for kind, pair in scores.items() if pair[0] >= _WORTH_KEEPING}
    lost = {kind: pair for kind, pair in comparable.items() if pair[1] < LEAST_SHARE[kind] * pair[0]}
    rises = {name: after[name] / before[name] - 1 for name in ("short_perplexity", "last_perplexity")}

    def recalled(pairs: dict[str, tuple[float, float]]) -> str:
        now = " and ".join(f"{found:.0f}% of {kind}" for kind, (_, found) in pairs.items())
        then = " and ".join(f"{found:.0f}%" for found, _ in pairs.values())
        return f"at {new} the model recalls {now}, against the original's {then} at {own}"

    faults = [recalled(lost)] if lost else []
    for name, where in {"short_perplexity": "on short text", "last_perplexity": f"at the end of {new}"}.items():
        if rises[name] > MOST_RISE:
            faults.append(f"perplexity {where} is {rises[name]:.0%} higher")
    if faults:
        advice = "try recall training (`train --objective recall`)"
        if trained_to_recall:
            advice = "try more steps of recall training, on text like yours, or a smaller max_length"
        return False, f"The extension failed: {', and '.join(faults)}; {advice}."
    if not comparable:
        return None, (
            f"There is no telling whether the extension worked: the original recalls too little at {own} tokens to "
            "compare with, so test the model on a task of your own."
        )
    change = f"{rises['short_perplexity']:+.1%}"
    return True, f"The extension worked: {recalled(scores)}, and perplexity on short text changes by {change}."
