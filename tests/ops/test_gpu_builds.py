import json
import re

import pytest

from tests.helpers import ROOT, python

pytest.importorskip("triton")


@pytest.mark.parametrize("architecture", [80, 90])
def test_every_kernel_compiles_and_fits(architecture):
    code = f"from tests.ops.compile_for_gpu import main; main({architecture})"
    builds = [json.loads(line) for line in python(code, env={"TRITON_INTERPRET": "0"}).stdout.splitlines()]

    sources = (ROOT / "hf_longctx" / "ops").glob("*/triton.py")
    launched = {
        (path.parent.name, name) for path in sources for name in re.findall(r"launch\(\s*(\w+),", path.read_text())
    }
    assert len(launched) >= 12 and launched <= {(build["op"], build["kernel"]) for build in builds}
    for build in builds:
        assert not build["atomic"], build
        assert build["shared"] <= 99 << 10, build  # what the smallest GPUs since sm_80 have
        assert build["spilled"] <= (0 if (build["case"], architecture) == ("bfloat16", 90) else 1024), build
