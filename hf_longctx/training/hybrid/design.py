"""The settings that say what a hybrid is to be."""

import math
from collections.abc import Collection
from typing import Annotated

from pydantic import Field

from hf_longctx.checkpoints.exporting.export import stock_config
from hf_longctx.messages import InputError
from hf_longctx.models.config import BackboneConfig
from hf_longctx.training.hybrid import forms
from hf_longctx.training.settings.fields import BINDING, Length, Settings

KEEP = 0.5
_LONGEST_WINDOW = 256  # the rows of practice have to reach well beyond it
_SHORTEST_CONTEXT = 32


class Design(Settings):
    keep: Annotated[float, BINDING] = Field(
        KEEP, gt=0, lt=1, description="The share of the layers that keep full attention, rounded down."
    )
    full_layers: Annotated[list[int] | None, BINDING] = Field(
        None, description="Those layers. Default: ranking chooses them."
    )
    window: Annotated[Length | None, BINDING] = Field(
        None, ge=1, le=_LONGEST_WINDOW, description="Give the others a window of this many tokens, and no recurrence."
    )

    def replaced(self, decoder: BackboneConfig) -> list[int]:
        """The layers that get a new mixer. Until ranking has chosen them, the last ones stand in for them."""
        layers = range(decoder.num_hidden_layers)
        kept = max(math.floor(round(self.keep * len(layers), 6)), 1)
        full = set(layers[:kept] if self.full_layers is None else self.full_layers)
        if not full or not full < set(layers):
            raise InputError(f"Some of the layers 0 to {len(layers) - 1} must keep full attention, and some must not.")
        return sorted(set(layers) - full)

    def makes_mamba(self, decoder: BackboneConfig) -> bool:
        return self.window is None and not decoder.qk_norm

    def config_for(self, decoder: BackboneConfig, replaced: Collection[int]) -> BackboneConfig:
        return forms.hybrid_config(decoder, replaced, self.window)

    def planned(self, decoder: BackboneConfig) -> BackboneConfig:
        """A config like the hybrid's. A decoder that this design does not suit is refused."""
        forms.check_decoder(decoder)
        if decoder.context_length < (least := max(2 * (self.window or 0), _SHORTEST_CONTEXT)):
            raise InputError(f"This hybrid needs a model that reads at least {least} tokens.")
        config = self.config_for(decoder, self.replaced(decoder))
        try:
            stock_config(config)
        except InputError as error:
            raise InputError(f"No server would run a hybrid of this model. {error}".partition(" Save ")[0]) from error
        return config
