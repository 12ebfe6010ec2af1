"""Several values for one key. Each lies in a place of its own, and another key has as many."""

from hf_longctx.evaluation.quiz.question import Material, Problem, Question
from hf_longctx.evaluation.tasks.words import NAMES, NOUNS


def make(material: Material) -> Problem:
    rng, each = material.rng, max(material.count // 2, 2)
    sources, questions = list[str](), []
    things = rng.sample(NOUNS, 2 * each)
    for name, packed in zip(rng.sample(NAMES, 2), (things[:each], things[each:])):
        own = range(len(sources), len(sources) + each)
        sources += [f" For the voyage, {name} packed the {thing}." for thing in packed]
        asked, lead_in = f"Which {each} things did {name} pack?", f"For the voyage, {name} packed {each} things: the"
        questions.append(Question(asked, lead_in, packed, own, bare=True, chance=0.5))
    return Problem(sources, questions)
