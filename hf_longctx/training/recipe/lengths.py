"""The former place of `training.settings.lengths`."""

from hf_longctx.training.settings.lengths import read_length

__all__ = ["read_length"]
