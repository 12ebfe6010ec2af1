"""Several keys at once: one question asks for the values of two."""

from hf_longctx.evaluation.quiz.question import Material, Problem, Question
from hf_longctx.evaluation.tasks.words import TOWNS


def make(material: Material) -> Problem:
    rng, count = material.rng, material.count
    names, towns = material.people(count), rng.sample(TOWNS, count)
    sources = [f" The letter from {name} was posted in {town}." for name, town in zip(names, towns)]
    questions = []
    for pair in zip(range(0, count, 2), range(1, count, 2)):
        both = " and ".join(names[number] for number in pair)
        asked, lead_in = f"Where were the letters from {both} posted?", f"The letters from {both} were posted in"
        questions.append(Question(asked, lead_in, [towns[n] for n in pair], pair, bare=True, chance=2 / count))
    return Problem(sources, questions)
