from importlib.util import find_spec

import pytest
import torch

from benchmarks.shared import interpreter
from hf_longctx.ops.backend import WITHOUT_TRITON


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Triton's interpreter takes seconds over each selective scan, so `make test` runs only one of them."""
    for item in items:
        is_interpreted_scan = "[triton" in item.name and "scan" in item.nodeid and not torch.cuda.is_available()
        if is_interpreted_scan and item.name != "test_with_every_option[triton-selective_scan-torch.float32]":
            item.add_marker(pytest.mark.slow)


def multiply_bfloat16(monkeypatch):
    """The interpreter's `tl.dot` would multiply the bits of bfloat16 as integers, so its operands are widened first."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder

    dot = InterpreterBuilder.create_dot

    def widening_dot(builder, left, right, *rest):
        return dot(builder, builder.cast_impl(left, tl.float32), builder.cast_impl(right, tl.float32), *rest)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", widening_dot)


@pytest.fixture(params=["cpu", "torch", "triton"])
def backend(request, monkeypatch):
    if request.param == "triton" and request.node.callspec.params.get("name") in WITHOUT_TRITON:
        pytest.skip("this op has no Triton kernel")
    if request.param == "cpu":
        pytest.importorskip("numba")
    if request.param == "triton" and not find_spec("triton"):
        pytest.skip("Triton is not installed")
    if request.param == "triton" and not torch.cuda.is_available():
        interpreter.speed_up()
        multiply_bfloat16(monkeypatch)
        # The interpreter is slow, so its rows are short. Short spans still make them cross several.
        monkeypatch.setattr("hf_longctx.ops.selective_scan.op.SPAN", 16)
        monkeypatch.setattr("hf_longctx.ops.ssd.op.SPAN", 64)
    return request.param


@pytest.fixture
def device(backend):
    """Where there is a GPU, the same tests run Triton and the torch path on it."""
    return "cuda" if backend != "cpu" and torch.cuda.is_available() else "cpu"
