"""Several values for one key. Each lies in a place of its own, and another key has as many."""

from hf_longctx.evaluation.quiz.question import Material, Problem, Question
from hf_longctx.evaluation.tasks.words import numbers


def make(material: Material) -> Problem:
    rng, each = material.rng, max(material.count // 2, 2)
    sources, questions = list[str](), []
    values = numbers(rng, 2 * each)
    for name, lucky in zip(material.people(2), (values[:each], values[each:])):
        own = range(len(sources), len(sources) + each)
        sources += [f" One lucky number of {name} is {value}." for value in lucky]
        asked, lead_in = f"What are the lucky numbers of {name}?", f"The {each} lucky numbers of {name} are"
        questions.append(Question(asked, lead_in, lucky, own, chance=0.5))
    return Problem(sources, questions)
