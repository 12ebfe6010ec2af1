"""What each part's process starts from: the sizes, the device and its description."""

import sys
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
import transformers

import hf_longctx
from benchmarks.gpu.parts import PEER_PACKAGES, Options
from benchmarks.shared import interpreter
from benchmarks.shared.models import Model
from hf_longctx.ops import backend
from hf_longctx.ops.doctor import versions

MODELS = {
    "mamba1": Model("mamba", 24, 50280),
    "mamba2": Model("mamba2", 24, 50288),
    "decoder": Model("llama", 30, 49152),
    "hybrid": Model("bamba", 24, 50288),
    "deltanet": Model("qwen3_5_text", 3, 4096),
    "experts": Model("qwen3_moe", 8, 49152),
    "stock-class": Model("olmo2", 30, 49152),  # a family that has no form of ours
}


class Size(NamedTuple):
    small: bool
    like: torch.Tensor  # has the device, and the type that is timed

    def pick(self, real: Any, small: Any) -> Any:
        return small if self.small else real

    @property
    def dtypes(self) -> list[torch.dtype]:
        """Those that are checked."""
        return list(dict.fromkeys([self.like.dtype, torch.float32]))

    def model(self, kind: str, layers: int | None = None) -> Model:
        model = MODELS[kind]
        if self.small:
            return Model(model.family, 2 if kind in ("decoder", "hybrid") else 1, 64, tiny=True)
        return model._replace(layers=layers or model.layers)


def prepare(options: Options, interprets: bool) -> Size:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    torch.set_num_threads(1)  # the parts fill the cores
    if options.device == "cpu":  # the interpreter cannot compute in bfloat16
        if interprets:
            interpreter.speed_up()
            backend.choose = _in_the_interpreter
        return Size(options.small, torch.empty(0))
    torch.backends.cudnn.allow_tf32 = False  # or stock's convolution would be no float32 reference
    dtype = torch.bfloat16 if torch.cuda.get_device_capability()[0] >= 8 else torch.float16
    return Size(options.small, torch.empty(0, device=options.device, dtype=dtype))


def _in_the_interpreter(device: torch.device, dtype: torch.dtype, op: str = "") -> backend.Choice:
    return backend.Choice("torch" if op in backend.WITHOUT_TRITON else "triton", "the interpreter stands in for a GPU")


def machine(size: Size) -> dict[str, Any]:
    found = {"device": "CPU, in Triton's interpreter", "dtype": name_of(size.like.dtype), "small": size.small}
    if size.like.is_cuda:
        card = torch.cuda.get_device_properties(0)
        found |= {"device": card.name, "capability": f"sm_{card.major}{card.minor}", "cuda": torch.version.cuda}
        found |= {"memory_gib": round(card.total_memory / 2**30, 1)}
    return found | {"versions": versions() | {"hf_longctx": hf_longctx.__version__}}


def is_installed(contender: str) -> bool:
    package = contender.split(",")[0]
    return package not in PEER_PACKAGES or find_spec(package) is not None


def loaded_peers() -> dict[str, str | None]:
    """The peer packages that this process has imported, and their versions."""
    return {name: getattr(sys.modules[name], "__version__", None) for name in PEER_PACKAGES if sys.modules.get(name)}


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
