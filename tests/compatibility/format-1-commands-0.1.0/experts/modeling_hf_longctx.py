"""Loads this model with the installed hf_longctx package."""

try:
    from hf_longctx import LongCtxHybridConfig, LongCtxHybridModel, LongCtxHybridForCausalLM, LongCtxHybridForSequenceClassification
except ModuleNotFoundError as error:
    if error.name != "hf_longctx":
        raise
    raise ImportError("This model needs the hf_longctx package. Run `pip install .` in a clone of its repository.") from error
