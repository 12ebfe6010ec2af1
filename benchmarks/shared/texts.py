"""Text and a tokenizer for runs that may fetch nothing."""

import random
import string

import datasets
from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast


def of_random_words(words: int, count: int = 8) -> tuple[PreTrainedTokenizerFast, datasets.Dataset]:
    """A tokenizer whose end token is 0, and `count` tokenised documents of at least that many words."""
    rng = random.Random(0)
    known = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 8))) for _ in range(300)]

    def sentence() -> str:
        return " ".join(rng.choices(known, k=10)).capitalize() + rng.choice([". ", ". ", ".\n\n"])

    documents = ["".join(sentence() for _ in range(words // 10 + 1)) for _ in range(count)]
    backend = ByteLevelBPETokenizer()
    backend.train_from_iterator(documents, 1024, special_tokens=["<end>"], show_progress=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", pad_token="<end>")
    return tokenizer, datasets.Dataset.from_dict({"input_ids": tokenizer(documents).input_ids})
