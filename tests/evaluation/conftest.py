import pytest

from hf_longctx.evaluation import Reader
from hf_longctx.inference.reader import Answered
from tests.helpers import tiny, tokenizer


class Scripted(Reader):
    """In place of a model, a function of the prompt's text answers."""

    def __init__(self, answer, chat=False):
        super().__init__(tiny(), tokenizer(), chat=chat)
        self.answer, self.prompts = answer, []

    def complete(self, prompt, max_new_tokens):
        self.prompts.append((self.encoder.tokenizer.decode(prompt), len(prompt) + max_new_tokens))
        return self.answer(self.prompts[-1][0])

    def ask(self, text, queries):
        return [Answered(self.complete(text + query.ids, query.new_tokens)) for query in queries]


@pytest.fixture
def scripted():
    return Scripted
