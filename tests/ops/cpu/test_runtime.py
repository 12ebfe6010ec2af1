"""The CPU kernels among threads, processes and folders."""

import gc
import shutil
import threading
import weakref

import pytest
import torch

from hf_longctx.ops.check import OPS, Sampler, errors
from tests.helpers import ROOT, python

numba = pytest.importorskip("numba")
_NORM = """
import torch
from hf_longctx.ops.check import OPS, Sampler
args = Sampler(length=2000, width=64).add_norm()
def run(*_):
    return OPS["add_norm"](args)[0]
"""


@pytest.fixture
def two_threads():
    if numba.config.NUMBA_NUM_THREADS < 2:
        pytest.skip("one core")
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("name", OPS)
def test_work_shared_among_threads(name, two_threads):
    args = getattr(Sampler(batch=1, groups=1, length=400, width=210, size=3), name)()
    assert max(errors(name, args, "cpu").values()) < 2e-5


@pytest.mark.parametrize("count", [1, 2])
def test_kernels_follow_torchs_thread_count(count, two_threads, monkeypatch):
    from hf_longctx.ops.cpu import launch

    seen, set_mode = set(), launch._set_float_mode
    monkeypatch.setattr(launch, "_set_float_mode", lambda mode: seen.add(threading.get_ident()) or set_mode(mode))
    torch.set_num_threads(count)
    OPS["add_norm"](Sampler(length=2000, width=64).add_norm())
    assert len(seen) == torch.get_num_threads() == count


def test_subnormal_numbers_survive_a_kernel():
    OPS["add_norm"](Sampler().add_norm())
    assert torch.tensor(1e-38) / 100 > 0


@pytest.mark.slow
def test_beside_and_inside_dataloader_workers():
    code = """
wanted = run()
for found in torch.utils.data.DataLoader(range(3), num_workers=2, collate_fn=run, timeout=200):
    assert torch.equal(found, wanted) and torch.equal(run(), wanted)
print("same")
"""
    assert "same" in python(_NORM + code).stdout


@pytest.mark.slow
def test_a_read_only_install_caches_elsewhere_or_says_so(tmp_path):
    """A file in the place of each cache folder stops root from writing too."""
    package = shutil.copytree(
        ROOT / "hf_longctx", tmp_path / "hf_longctx", ignore=shutil.ignore_patterns("__pycache__")
    )
    for folder in [package, *(path for path in package.rglob("*") if path.is_dir())]:
        (folder / "__pycache__").touch()
    code = (
        _NORM
        + "run(); from hf_longctx.ops.add_norm.cpu import _forward as f; print(len(f._dispatcher.stats.cache_hits))"
    )
    writable = {"XDG_CACHE_HOME": str(tmp_path / "home"), "HOME": str(tmp_path / "home"), "NUMBA_CACHE_DIR": ""}
    assert [python(code, env=writable, cwd=tmp_path).stdout.strip() for _ in range(2)] == ["0", "1"]
    nowhere = dict.fromkeys(["XDG_CACHE_HOME", "HOME"], str(package / "__pycache__")) | {"NUMBA_CACHE_DIR": ""}
    assert python(code, env=nowhere, cwd=tmp_path).stderr.count("Set NUMBA_CACHE_DIR") == 1


def test_a_kernel_holds_on_to_no_input(two_threads):
    args = Sampler(length=2000, width=64).add_norm()
    OPS["add_norm"](args)
    values = args.x.numpy().copy()
    alive = weakref.ref(values)
    gc.disable()
    try:
        OPS["add_norm"](args._replace(x=torch.from_numpy(values)))
        del values
        assert alive() is None
    finally:
        gc.enable()
