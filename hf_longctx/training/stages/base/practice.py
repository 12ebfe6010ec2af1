"""What the stages share that train an edit on rows which they write themselves."""

from dataclasses import replace

from hf_longctx.training.engine.phases import Phase
from hf_longctx.training.stages.base.stage import Stage

# Such a stage evaluates no rows, so a recipe's values of these are for its other stages.
_FIXED = {"eval_strategy": "no", "eval_on_start": False, "load_best_model_at_end": False}
_FIXED |= {"train_sampling_strategy": "random"}


class OnPractice(Stage):
    """A stage that writes its own rows. Each of its phases passes through `with_fixed_arguments`."""

    def freezes_weights(self) -> bool:
        return True

    def uses(self, name: str) -> bool:
        return name not in _FIXED and super().uses(name)


def with_fixed_arguments(phase: Phase) -> Phase:
    """Give the phase those training arguments that a recipe cannot change in such a stage."""
    return replace(phase, arguments={**phase.arguments, **_FIXED})
