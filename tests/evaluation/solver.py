"""A reader that answers every kind of task from the text alone, by patterns."""

import random
import re

from hf_longctx.evaluation import Reader
from hf_longctx.evaluation.tasks.reworded import FORMS
from hf_longctx.inference.reader import Answered
from tests.helpers import tiny, tokenizer


def prose(words, seed=0):
    rng = random.Random(seed)
    return " ".join("".join(rng.choices("abcdefghijklmnop", k=5)) + "." * (rng.random() < 0.2) for _ in range(words))


def after(text, cue):
    return re.findall(re.escape(cue) + r" ?(\w+)", text)


def solve(text, asked):
    for form in FORMS:  # a row uses each form once
        if re.search(re.escape(form.question).replace(r"\{name\}", r"\w+"), asked):
            source = re.escape(form.source).replace(r"\{name\}", r"\w+").replace(r"\{value\}", r"(\w+)")
            return re.findall(rf" {source}", text)
    asked = asked.split("[assistant]")[-1].split("Answer:")[-1].strip() or asked
    if found := re.search(r"Which code has (\w+)\?", asked):
        return after(text, f"{found[1]} has the code")
    if found := re.match(r"The \d lucky numbers of (\w+)", asked):
        return after(text, f"number of {found[1]} is")
    if found := re.match(r"The letters from (\w+) and (\w+)", asked):
        return [town for name in found.groups() for town in after(text, f"from {name} was posted in")]
    if found := re.match(r"The tutor of (\w+)", asked):
        return [thing for tutor in after(text, f"{found[0]} is") for thing in after(text, f" {tutor} carved a")]
    if found := re.match(r"assert (\S+) ==(.*)", asked):
        return after(text, f"{found[1]} ={found[2]}") + after(text, f'{found[1]}:\n    return "')
    return after(text, asked)


class Solver(Reader):
    """Sees the last `reach` tokens of a row. Its loss on text is always `loss`."""

    def __init__(self, reach=10**9, loss=1.0, chat=False):
        super().__init__(tiny(), tokenizer(), name="solver", chat=chat)
        self.reach, self.loss, self.rows = reach, loss, []

    def ask(self, text, queries):
        decode = self.encoder.tokenizer.decode
        self.rows.append((decode(text), len(text) + max(query.size for query in queries)))
        seen, answers = decode(text[-self.reach :]), []
        for query in queries:
            if query.scored:
                knows = decode(query.ids[-query.scored :]) in seen
                guessed = [knows or token % 5 == 0 for token in query.ids[-query.scored :]]
                answers.append(Answered("", guessed, [self.loss] * query.scored))
            else:
                answers.append(Answered(", ".join(solve(seen, decode(query.ids)))))
        return answers

    def losses(self, document):
        return [self.loss] * (len(document["input_ids"]) - 1)
