"""The delta rule on flash-linear-attention. It lies in a folder of its own, or stock models would take it too."""

import json
import os

import pytest
import torch

from hf_longctx.ops import backend
from hf_longctx.ops.check import Sampler, errors
from tests.helpers import ROOT, python

FLA = ROOT / ".venv" / "fla"


@pytest.mark.slow
@pytest.mark.skipif(not FLA.is_dir(), reason="needs fla-core in .venv/fla")
def test_its_kernels_give_the_reference_with_boundaries_and_states():
    pytest.importorskip("triton")
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(FLA)]))
    results = json.loads(python("import tests.ops.gpu.fla_errors", env={"PYTHONPATH": path}).stdout.splitlines()[-1])
    assert len(results) >= 3
    for limit, found in results:
        assert "gradient of g" in found and max(found.values()) <= limit, found


@pytest.mark.parametrize("sizes", [{"length": 1}, {"length": 3, "size": 257}], ids=str)
def test_what_it_does_not_suit_takes_the_torch_path(sizes):
    assert max(errors("delta_rule", Sampler(**sizes).delta_rule(), "fla").values()) < 2e-5


@pytest.mark.parametrize(
    ("is_installed", "dtype", "generation", "triton", "wanted"),
    [
        (True, torch.bfloat16, 8, [3, 6, 0], "fla"),
        (True, torch.bfloat16, 9, [3, 7, 1], "fla"),
        (True, torch.bfloat16, 9, [3, 7, 0], "torch"),
        (True, torch.bfloat16, 7, [3, 9, 0], "torch"),
        (True, torch.float32, 8, [3, 9, 0], "torch"),
        (False, torch.bfloat16, 8, [3, 9, 0], "torch"),
    ],
)
def test_where_it_is_chosen(is_installed, dtype, generation, triton, wanted, monkeypatch):
    monkeypatch.setattr(backend, "_HAS_FLA", is_installed)
    monkeypatch.setattr(backend, "_HAS_TRITON", True)
    monkeypatch.setattr(backend, "_triton_version", lambda: triton)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (generation, 0))
    assert backend.choose(torch.device("cuda"), dtype, "delta_rule").backend == wanted
