"""The former place of `training.settings.fields`."""

from hf_longctx.training.settings.fields import BINDING, Dtype, Length

__all__ = ["BINDING", "Dtype", "Length"]
