"""Questions in other words than their sources, as people ask them. Copying a sentence does not answer one."""

from collections.abc import Sequence
from typing import NamedTuple

from hf_longctx.evaluation.quiz.question import Material, Problem, Question
from hf_longctx.evaluation.tasks import words


class Form(NamedTuple):
    source: str
    question: str
    lead_in: str
    values: Sequence[str] = ()  # by default, the name of another person


FORMS = (
    Form("{name} works as a {value}.", "What is {name}'s job?", "By profession, {name} is a", words.TRADES),
    Form(
        "{name} plays the {value}.", "What does {name} make music on?", "{name}'s instrument is the", words.INSTRUMENTS
    ),
    Form("{name} speaks {value} at home.", "Which language does {name} know?", "{name} is fluent in", words.LANGUAGES),
    Form("{name} flew to {value} for a week.", "Which city did {name} visit?", "{name} visited", words.TOWNS),
    Form("{name} painted the barn {value}.", "What colour is {name}'s barn?", "Its colour is", words.COLOURS),
    Form("{name} breeds {value} on a farm.", "Which animals does {name} keep?", "{name} keeps", words.ANIMALS),
    Form("{name} picks {value} every autumn.", "Which fruit does {name} harvest?", "{name} harvests", words.FRUITS),
    Form("{name}'s shop closes each {value}.", "When is {name}'s store shut?", "It is shut on", words.DAYS),
    Form("{name} opened a brewery in {value}.", "When was the brewery founded?", "It dates from", words.YEARS),
    Form("In {value}, fire ruined {name}'s mill.", "When did the mill burn?", "It burnt down in", words.YEARS),
    Form("{value} designed a bridge for {name}.", "Who was the bridge's architect?", "The architect was"),
    Form("{value} beat {name} at chess.", "Who won the game against {name}?", "The winner was"),
    Form("{value} wrote a novel about {name}.", "Who is the author of the book on {name}?", "The author is"),
    Form("{value} married {name} last spring.", "Who is {name}'s spouse?", "{name}'s spouse is"),
)


def make(material: Material) -> Problem:
    rng, problem = material.rng, Problem([], [])
    for number, form in enumerate(rng.sample(FORMS, 2 * material.count)):
        name = next(material.names)
        value = rng.choice(form.values) if form.values else next(material.names)
        problem.sources.append(" " + form.source.format(name=name, value=value))
        problem.questions.append(
            Question(form.question.format(name=name), form.lead_in.format(name=name), [value], [number])
        )
    return problem
