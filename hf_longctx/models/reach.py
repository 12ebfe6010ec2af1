"""How far a model reads. Our configs and those of stock classes answer this in the same way."""

from typing import TYPE_CHECKING, Any


class Reach:
    """A base of configs, which bring the fields that it reads."""

    if TYPE_CHECKING:
        extension: dict[str, Any] | None
        max_position_embeddings: int

        @property
        def use_rope(self) -> bool: ...

        @property
        def full_attention_layers(self) -> list[int]: ...

    @property
    def context_length(self) -> int:
        """How far the model is set up to read. Dynamic RoPE leaves `max_position_embeddings` at the trained length."""
        return self.extension["max_length"] if self.extension else self.max_position_embeddings

    @property
    def length_limit(self) -> int | None:
        """The context length, if the model has RoPE outside a window. Nothing else sets a limit."""
        return self.context_length if self.use_rope and self.full_attention_layers else None
