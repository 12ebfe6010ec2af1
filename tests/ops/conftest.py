from importlib.util import find_spec

import numpy as np
import pytest
import torch


def _scan_by_doubling(self, inputs):
    """Triton's interpreter scans one element at a time, which takes minutes. This calls the same combining function
    on whole arrays, and in a tree as a GPU does, so it also shows that the function is associative."""
    values = [np.moveaxis(t.handle.data, self.axis, 0) for t in inputs]
    reach = 1
    while reach < len(values[0]):
        earlier = [self.to_tensor(np.roll(v, reach, 0), t.dtype) for v, t in zip(values, inputs)]
        later = [self.to_tensor(v, t.dtype) for v, t in zip(values, inputs)]
        combined = self.combine_fn.fn(*earlier, *later)
        values = [np.concatenate([v[:reach], new.handle.data[reach:]]) for v, new in zip(values, combined)]
        reach *= 2
    return [self.to_tensor(np.ascontiguousarray(np.moveaxis(v, 0, self.axis)), t.dtype) for v, t in zip(values, inputs)]


@pytest.fixture(params=["cpu", "torch", "triton"])
def backend(request, monkeypatch):
    if request.param == "cpu":
        pytest.importorskip("numba")
    if request.param == "triton" and not find_spec("triton"):
        pytest.skip("Triton is not installed")
    if request.param == "triton" and not torch.cuda.is_available():
        monkeypatch.setattr("triton.runtime.interpreter.ScanOps.generic_scan", _scan_by_doubling)
    return request.param


@pytest.fixture
def device(backend):
    """Where there is a GPU, the same tests run Triton and the torch path on it."""
    return "cuda" if backend != "cpu" and torch.cuda.is_available() else "cpu"
