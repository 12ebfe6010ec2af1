"""Questions that share nothing with their source but a name, so that copying a sentence does not answer them."""

from hf_longctx.evaluation.quiz.question import Material, Problem, Question
from hf_longctx.evaluation.tasks.words import INSTRUMENTS, LANGUAGES, TRADES

# A source, a question, its lead-in, and the values to draw from.
_FORMS = (
    (" {name} works as a {value}.", "What is {name}'s profession?", "By profession, {name} is a", TRADES),
    (" {name} plays the {value}.", "Which instrument has {name} learnt?", "{name} has learnt the", INSTRUMENTS),
    (" {name} speaks {value}.", "Which foreign language does {name} know?", "{name} is fluent in", LANGUAGES),
)


def make(material: Material) -> Problem:
    rng, count = material.rng, material.count
    source, asked, lead_in, pool = rng.choice(_FORMS)
    names, values = material.people(count), rng.sample(pool, count)
    sources = [source.format(name=name, value=value) for name, value in zip(names, values)]
    questions = [
        Question(asked.format(name=name), lead_in.format(name=name), [value], [number], chance=1 / count)
        for number, (name, value) in enumerate(zip(names, values))
    ]
    return Problem(sources, questions)
