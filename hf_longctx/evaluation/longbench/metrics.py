"""LongBench's metrics. Each takes a prediction, one right answer and the task's classes, and gives 0 to 1."""

import difflib
import functools
import logging
import re
import string
import sys
from collections import Counter
from collections.abc import Callable, Sequence

from hf_longctx.messages import InputError

Metric = Callable[[str, str, Sequence[str]], float]

_MARKS = re.escape(string.punctuation)
# Full-width and CJK marks, dashes and quotes. LongBench's list lacks U+300A and U+FF0E, so they stay.
_CHINESE_MARKS = (
    r"\uff01-\uff0d\uff0f\uff1a-\uff20\uff3b-\uff40\uff5b-\uff64\u3001-\u3003\u300b-\u3011\u3014-\u301f"
    r"\u3030\u303e\u303f\u2013\u2014\u2018\u2019\u201b-\u201f\u2026\u2027\ufe4f"
)


@functools.cache
def chinese_tokenizer() -> Callable[[str], list[str]]:
    try:
        import jieba
    except ModuleNotFoundError as error:
        raise InputError('Chinese tasks need jieba. Install the chinese extra: pip install ".[chinese]"') from error
    jieba.setLogLevel(logging.WARNING)
    return jieba.lcut


def f1(prediction: str, answer: str, _: Sequence[str]) -> float:
    bare = (re.sub(f"[{_MARKS}]", "", text.lower()) for text in (prediction, answer))
    return _overlap(*(re.sub(r"\b(an?|the)\b", " ", text).split() for text in bare))


def f1_chinese(prediction: str, answer: str, _: Sequence[str]) -> float:
    def words(text: str) -> list[str]:
        bare = (re.sub(rf"[\s{_MARKS}{_CHINESE_MARKS}]", "", word.lower()) for word in chinese_tokenizer()(text))
        return [word for word in bare if word]

    return _overlap(words(prediction), words(answer))


def rouge_l(prediction: str, answer: str, _: Sequence[str]) -> float:
    from rouge import Rouge

    if not (prediction.strip(".") and answer.strip(".")):  # no sentence
        return 0.0
    # The package recurses once per word. LongBench's scorer turns the error for a long sentence into a 0.
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + len(prediction) + len(answer))
    try:
        return Rouge(["rouge-l"]).get_scores(prediction, answer)[0]["rouge-l"]["f"]
    finally:
        sys.setrecursionlimit(limit)


def rouge_l_chinese(prediction: str, answer: str, classes: Sequence[str]) -> float:
    prediction, answer = (" ".join(chinese_tokenizer()(text)) for text in (prediction, answer))
    return rouge_l(prediction, answer, classes)


def named_class(prediction: str, answer: str, classes: Sequence[str]) -> float:
    named = [name for name in classes if name in prediction and (name == answer or name not in answer)]
    return 1 / len(named) if answer in named else 0.0


def same_number(prediction: str, answer: str, _: Sequence[str]) -> float:
    numbers, wanted = re.findall(r"\d+", prediction), re.findall(r"\d+", answer)
    return numbers.count(wanted[0]) / len(numbers) if numbers else 0.0


def similar_code(prediction: str, answer: str, _: Sequence[str]) -> float:
    line = next((line for line in prediction.lstrip("\n").split("\n") if not re.search("`|#|//", line)), "")
    return round(100 * difflib.SequenceMatcher(None, line, answer).ratio()) / 100


def _overlap(found: list[str], wanted: list[str]) -> float:
    return 2 * (Counter(found) & Counter(wanted)).total() / max(len(found) + len(wanted), 1)
