"""All that changes another library's state. `register` runs when hf_longctx is imported."""

import sys
from importlib.abc import MetaPathFinder

from hf_longctx.integrations import auto, peft, stub, trl
from hf_longctx.models import config, publishing


def register() -> None:
    auto.register()
    config.BEFORE_SAVE.append(stub.write_stub)
    publishing.BEFORE_STATE_DICT.append(peft.watch_adapters)
    peft.register_targets()
    if "trl" in sys.modules:
        trl.guard_references()
    sys.meta_path.insert(0, _Watcher())


class _Watcher(MetaPathFinder):
    """Registers with peft and TRL when they are imported, so that nobody else waits for them. It finds no module."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "peft.tuners.lora.model":  # peft has made its table by then
            peft.register_targets()
        elif name == "trl.trainer.base_trainer":
            trl.guard_references()
