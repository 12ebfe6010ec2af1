"""A model on this machine as the writer of questions."""

from hf_longctx.data.synthesis.writers import MOST_TOKENS
from hf_longctx.inference.reader import Reader, UnreadError
from hf_longctx.messages import InputError


class LocalWriter:
    """A chat model in this process. Its reader's journal keeps the replies."""

    workers = 1

    def __init__(self, reader: Reader) -> None:
        self.reader, self.name = reader, reader.name

    def reply(self, said: list[str]) -> str | None:
        try:
            return self.reader.reply(self.reader.encoder.chat_prompt(said), MOST_TOKENS)
        except UnreadError as error:
            raise InputError(f"{self.name} cannot write questions. {error}") from None
