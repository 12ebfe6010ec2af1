"""The base of our trainers."""

from pathlib import Path
from typing import Any, NoReturn

from torch import Tensor, nn

from hf_longctx.layers.norm import Norm
from hf_longctx.messages import InputError
from hf_longctx.training.published import PublishingTrainer
from hf_longctx.training.resume import last_whole_checkpoint

_UNDECAYED = ("A_log", "D")  # decay would pull the state's time scales and the skip connection towards nothing


class CarefulTrainer(PublishingTrainer):
    """What holds under any loss: the weight-decay groups, and checkpoints that can be trusted."""

    def get_decay_parameter_names(self, model: nn.Module) -> list[str]:
        norms = {id(p) for module in model.modules() if isinstance(module, Norm) for p in module.parameters()}
        spared = {n for n, p in model.named_parameters() if id(p) in norms or n.rpartition(".")[2] in _UNDECAYED}
        return [name for name in super().get_decay_parameter_names(model) if name not in spared]

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        """`True` resumes from the last whole checkpoint, and from the start if there is none."""
        if resume_from_checkpoint is True:
            with self.args.main_process_first(local=self.args.save_on_each_node):
                resume_from_checkpoint = last_whole_checkpoint(Path(self.args.output_dir))
        output = super().train(resume_from_checkpoint, *args, **kwargs)
        self._check_weights()
        return output

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        loss = super().training_step(*args, **kwargs)
        if not loss.isfinite():
            self._stop(f"The loss is {float(loss)} in step {self.state.global_step + 1}")
        return loss

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self._check_weights()
        super()._save_checkpoint(*args, **kwargs)

    def _check_weights(self) -> None:
        """A finite loss can still have a gradient that is not."""
        trained = (getattr(p, "_local_tensor", p) for p in self.model.parameters() if p.requires_grad)  # its shard
        if not all(bool(p.isfinite().all()) for p in trained):
            self._stop(f"Some weights are not finite after step {self.state.global_step}")

    def _stop(self, fault: str) -> NoReturn:
        raise InputError(f"{fault}, so training stopped, with its checkpoints unspoilt. Try a lower learning_rate.")
