"""A chain of two steps: one source names a second key, whose value is the answer."""

from hf_longctx.evaluation.quiz.question import Material, Problem, Question
from hf_longctx.evaluation.tasks.words import NOUNS


def make(material: Material) -> Problem:
    rng, chains = material.rng, max(material.count // 2, 2)
    names, things = material.people(2 * chains), rng.sample(NOUNS, chains)
    sources, questions = list[str](), []
    for pupil, tutor, thing in zip(names[:chains], names[chains:], things):
        steps = len(sources), len(sources) + 1
        sources += [f" The tutor of {pupil} is {tutor}.", f" {tutor} carved a {thing}."]
        asked, lead_in = f"What did the tutor of {pupil} carve?", f"The tutor of {pupil} carved a"
        questions.append(Question(asked, lead_in, [thing], steps, chance=1 / chains))
    return Problem(sources, questions)
