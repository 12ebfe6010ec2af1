"""What Triton's compiler makes of the kernels. None of this needs a GPU."""

import functools
import json
import random
import re

import pytest

from hf_longctx.ops.check import REAL_SIZES
from hf_longctx.ops.selective_scan.op import SPAN
from tests.helpers import ROOT, python

pytest.importorskip("triton")
pytestmark = pytest.mark.slow

COMPILING = {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}


@functools.cache
def builds(architecture):
    code = f"from tests.ops.gpu.compile_for_gpu import main; main({architecture})"
    return [json.loads(line) for line in python(code, env=COMPILING).stdout.splitlines()]


@pytest.mark.parametrize("architecture", [75, 80])
def test_the_kernels_fit_older_cards(architecture):
    shared = {75: 64, 80: 99}[architecture] << 10  # the least among the cards of that generation
    assert len(builds(architecture)) >= 10
    for build in builds(architecture):
        assert build["shared"] <= shared and build["spilled"] <= 1024, build


def test_every_kernel_fits_hopper():
    sources = (ROOT / "hf_longctx" / "ops").glob("*/*.py")
    launched = {name for path in sources for name in re.findall(r"launch\(\s*(_\w+),", path.read_text())}
    assert len(launched) >= 12 and launched == {build["kernel"] for build in builds(90)}
    for build in builds(90):
        assert not build["atomic"] and not build["races"], build
        assert build["shared"] <= 99 << 10, build  # later cards for desktops take this code too
        assert build["spilled"] <= (0 if build["case"].startswith("half") else 1024), build


def test_the_scan_takes_few_instructions():
    """Forward and backward. A thread loops over a span's tokens, with one channel's states."""
    scan = [build for build in builds(90) if (build["op"], build["case"]) == ("selective_scan", "half")]
    states, total = REAL_SIZES["selective_scan"]["size"], 0
    for build in scan:
        if build["kernel"] == "_pass":  # runs once for a span, and a thread holds four states
            total += build["instructions"] / SPAN / 4
        else:
            total += (build["in_loop"] + (build["instructions"] - build["in_loop"]) / SPAN) / states
    assert len(scan) == 6 and 40 < total <= 100


def test_new_lengths_build_no_new_kernel():
    lengths = random.Random(0).sample(range(7700, 8192), 100)
    shapes = [(1, 8192), *((1, length) for length in lengths), (1, 16), (2, 129), (16, 64), (3, 1024)]
    done = python("from tests.ops.gpu.cache_keys import main; main()", json.dumps(shapes), env=COMPILING)
    counts = json.loads(done.stdout)
    assert counts[0] >= 20 and counts == [counts[0]] * len(shapes)
