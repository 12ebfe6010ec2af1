"""Judges an extension, by comparing the original model at its own length with the final one at the new length."""

from collections.abc import Callable, Iterable
from math import nan

from hf_longctx.evaluation.quiz import Quiz, Size, shortened
from hf_longctx.evaluation.recall import KINDS, Recall, build_quizzes, cut_texts, recall_on
from hf_longctx.inference.losses import Document
from hf_longctx.inference.reader import UNREAD, DataNames, Reader, Report
from hf_longctx.messages import InputError

# What the final model must keep. Facts are few and all-or-nothing, so their share is allowed to vary most.
LEAST_SHARE = {"facts": 0.75, "passages": 0.85}
MOST_RISE = 0.05  # in perplexity, on short text and at the end of a long one
SHORT = 2048
_WORTH_KEEPING = 20  # percent. Below it, the original has no recall to compare with.


class Side(Recall):
    short_perplexity: float


class VerdictReport(Report):
    worked: bool | None
    sentence: str
    samples: int
    short_length: int
    original: Side
    final: Side


def measure_verdict(
    original: Callable[[], Reader],
    final: Callable[[], Reader],
    documents: Iterable[Document],
    lengths: tuple[int, int],
    *,
    samples: int = 4,
    seed: int = 0,
    data: DataNames = None,
) -> VerdictReport:
    """Measure both models, each at its one of `lengths`, and judge the extension. One model is loaded at a time.

    Both are asked the same facts and the same passages, and their texts end with the same tokens.
    """
    own, new = lengths
    texts, short = cut_texts(documents, max(lengths), samples), min(own, SHORT)
    size = Size.fitting(short)

    def measure(reader: Reader, length: int) -> Side:
        rows = {n: build_quizzes(texts, n, size, reader.encoder, seed) for n in {short, length, new}}
        near = _read_all(reader, rows[short], size, whole_text=True)
        far = near if length == short else _read_all(reader, rows[length], size)
        if length < new:  # some passages are far easier than others, which would outweigh what the extension does
            far = _with_passages(far, _read_all(reader, [shortened(row, length) for row in rows[new]], size))
        return {**far, "short_perplexity": near["perplexity"] or nan}

    before = measure(original(), own)
    reader = final()
    after = measure(reader, new)
    runs = (getattr(reader.model.config, "history", None) or {}).get("runs", [])
    worked, sentence = judge(before, after, any(run["settings"].get("objective") == "recall" for run in runs))
    return {
        **reader.describe("verdict", data, seed),
        "worked": worked,
        "sentence": sentence,
        "samples": samples,
        "short_length": short,
        "original": before,
        "final": after,
    }


def _read_all(reader: Reader, quizzes: list[Quiz], size: Size, whole_text: bool = False) -> Recall:
    found = recall_on(reader, quizzes, size, whole_text)
    if reasons := list(found["unread"]):
        raise InputError(f"A row of {found['length']:,} tokens is {UNREAD[reasons[0]]}.")
    return found


def _with_passages(own: Recall, other: Recall) -> Recall:
    """`own`, with the scores of the other's passages in place of its own."""
    facts = [result for result in own["results"] if result["kind"] == "facts"]
    passages = [result for result in other["results"] if result["kind"] == "passages"]
    return {**own, "passages": other["passages"], "results": facts + passages}


def judge(before: Side, after: Side, trained_to_recall: bool) -> tuple[bool | None, str]:
    """Return whether the extension worked, or None if that cannot be told, and one sentence that says so."""
    new, own = f"{after['length']:,} tokens", f"{before['length']:,}"
    scores = {str(kind): (before[kind]["score"] or 0, after[kind]["score"] or 0) for kind in KINDS}
    comparable = {kind: pair for kind, pair in scores.items() if pair[0] >= _WORTH_KEEPING}
    lost = {kind: pair for kind, pair in comparable.items() if pair[1] < LEAST_SHARE[kind] * pair[0]}
    short_rise = after["short_perplexity"] / before["short_perplexity"] - 1
    last_rise = (after["last_perplexity"] or nan) / (before["last_perplexity"] or nan) - 1

    def recalled(pairs: dict[str, tuple[float, float]]) -> str:
        now = " and ".join(f"{found:.0f}% of {kind}" for kind, (_, found) in pairs.items())
        then = " and ".join(f"{found:.0f}%" for found, _ in pairs.values())
        return f"at {new} the model recalls {now}, against the original's {then} at {own}"

    faults = [recalled(lost)] if lost else []
    rises = {"on short text": short_rise, f"at the end of {new}": last_rise}
    faults += [f"perplexity {where} is {rise:.0%} higher" for where, rise in rises.items() if rise > MOST_RISE]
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
    return True, f"The extension worked: {recalled(scores)}, and perplexity on short text changes by {short_rise:+.1%}."
