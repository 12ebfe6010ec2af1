"""Look-ups: the value of one key, among entries that differ only in their keys and values."""

from collections.abc import Iterator
from typing import NamedTuple

from hf_longctx.evaluation.quiz.question import Material, Problem, Question
from hf_longctx.evaluation.tasks.words import ADJECTIVES, NOUNS, numbers


class Form(NamedTuple):
    entry: str
    question: str
    lead_in: str | None = None  # by default the entry up to its value
    numeric: bool = False


_PROSE = (
    Form(" The locker of {key} opens with {value}.", "What opens the locker of {key}?", numeric=True),
    Form(" The parcel for {key} bears the picture of a {value}.", "Which picture does the parcel for {key} bear?"),
    Form(" The raffle ticket held by {key} reads {value}.", "What does the ticket held by {key} read?", numeric=True),
    Form(" The bicycle that {key} rides is painted with a {value}.", "What is painted on the bicycle of {key}?"),
)
_CODE = (
    Form('\ndef fetch_{key}():\n    return "{value}"\n', "What does fetch_{key} return?", 'assert fetch_{key}() == "'),
    Form("\nlimits.{key} = {value}\n", "What is limits.{key}?", "assert limits.{key} ==", numeric=True),
    Form('\nALIASES["{key}"] = "{value}"\n', 'What is ALIASES["{key}"]?', 'assert ALIASES["{key}"] == "'),
    Form("\n#define MAX_{key} {value}\n", "How is MAX_{key} defined?", numeric=True),
)
_RECORDS = (
    Form('\n{{"owner": "{key}", "emblem": "{value}"}}\n', "Which emblem is in the record of {key}?"),
    Form("\n| {key} | invoice | {value} |\n", "Which invoice is in the row of {key}?", numeric=True),
    Form('\n<guest name="{key}" cabin="{value}"/>\n', "Which cabin is in the record of {key}?"),
    Form("\n- member: {key}\n  badge: {value}\n", "Which badge is in the record of {key}?", numeric=True),
)


def in_prose(material: Material) -> Problem:
    return _look_up(material, _PROSE, material.names)


def in_code(material: Material) -> Problem:
    return _look_up(material, _CODE, iter(material.rng.sample(ADJECTIVES, len(ADJECTIVES))))


def in_records(material: Material) -> Problem:
    return _look_up(material, _RECORDS, material.names)


def _look_up(material: Material, forms: tuple[Form, ...], keys: Iterator[str]) -> Problem:
    """One set of entries has words as its values, and one numbers. A short row has room for only one of the two."""
    rng, count, problem = material.rng, material.count, Problem([], [])
    for numeric in rng.sample([False, True], 2 if count > 2 else 1):
        form = rng.choice([form for form in forms if form.numeric == numeric])
        lead_in = form.lead_in or form.entry.partition("{value}")[0].strip()
        for value, key in zip(numbers(rng, count) if numeric else rng.sample(NOUNS, count), keys):
            asked, source = form.question.format(key=key), [len(problem.sources)]
            question = Question(asked, lead_in.format(key=key), [value], source, bare=True, chance=1 / count)
            problem.questions.append(question)
            problem.sources.append(form.entry.format(key=key, value=value))
    return problem
