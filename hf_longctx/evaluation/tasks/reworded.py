"""Questions that share nothing with their source but a name, so that copying a sentence does not answer them."""

from hf_longctx.evaluation.quiz.question import Material, Problem, Question
from hf_longctx.evaluation.tasks.words import NAMES, NOUNS, TOWNS

# A source, a question, its lead-in, and the values to draw from.
_FORMS = (
    (" {name} was born in {value}.", "Which city does {name} come from?", "{name} comes from", TOWNS),
    (" {name} bought one {value} at a fair.", "What did {name} purchase?", "{name} purchased the", NOUNS),
    (" {name} flew to {value} on Monday.", "Which city did {name} visit?", "{name} visited", TOWNS),
    (" {name} cannot find one {value} anywhere.", "What has {name} lost?", "{name} has lost the", NOUNS),
)


def make(material: Material) -> Problem:
    rng, count = material.rng, material.count
    source, asked, lead_in, pool = rng.choice(_FORMS)
    names, values = rng.sample(NAMES, count), rng.sample(pool, count)
    sources = [source.format(name=name, value=value) for name, value in zip(names, values)]
    questions = [
        Question(asked.format(name=name), lead_in.format(name=name), [value], [number], chance=1 / count)
        for number, (name, value) in enumerate(zip(names, values))
    ]
    return Problem(sources, questions)
