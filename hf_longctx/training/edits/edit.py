"""The interface of an edit: the way in which a student differs from its teacher."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager

from transformers import PreTrainedModel

from hf_longctx.checkpoints.by_layer import Weights, layers_of, read_layer, weights_by_layer


class Edit(ABC):
    """Adds weights to a frozen model. Only these are trained and go into checkpoints, and then they are merged."""

    @abstractmethod
    def attach(self, model: PreTrainedModel) -> PreTrainedModel:
        """Add the weights as submodules, and return the edited model. That is `model` itself or a wrapper around it.

        A model that was sharded, quantised or in half precision is not the one that is saved. A copy of the edit is
        then attached to a new copy of the model in float32, gets the trained weights by their names, and is merged.
        """

    @abstractmethod
    def disabled(self, edited: PreTrainedModel) -> AbstractContextManager[None]:
        """Switch the edit off for a block. The model is then the teacher, with no second copy."""

    @abstractmethod
    def merge(self, edited: PreTrainedModel) -> PreTrainedModel:
        """Fold the edit into the model's own weights, in place, and return the plain model."""

    @abstractmethod
    def remove(self, edited: PreTrainedModel) -> PreTrainedModel:
        """Take the edit off without merging it, and return the plain model."""

    def merge_by_layer(self, edited: PreTrainedModel) -> tuple[PreTrainedModel, Iterator[Weights]]:
        """Merge into a model whose layers are unread. Return the plain model, and its weights a layer at a time.

        This reads the whole model. An edit that can merge each layer alone overrides it.
        """
        for layer in layers_of(edited).values():
            read_layer(layer)
        model = self.merge(edited)
        return model, ({name: t.detach() for name, t in weights.items()} for _, weights in weights_by_layer(model))
