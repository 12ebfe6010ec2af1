"""The kernels on shapes and options that hypothesis draws, from a fixed seed."""

import pytest
import torch

from hf_longctx.ops.check import OPS, TOLERANCE, Sampler, errors

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies


@pytest.mark.parametrize("name", OPS)
def test_any_shape_with_any_options(name, backend, device):
    interpreted = (backend, device) == ("triton", "cpu")

    @hypothesis.settings(max_examples=6 if interpreted else 30)
    @hypothesis.given(st.data())
    def check(data):
        most = {"batch": 2, "length": 70, "groups": 2, "width": 40, "size": 4}
        most |= {} if interpreted else {"batch": 3, "length": 150, "groups": 3, "size": 18}
        least = {"width": 3}  # a centred norm of fewer values has no gradient to compare
        least |= {"size": 3} if name == "delta_rule" else {}  # nor has the norm of a key
        sizes = {field: data.draw(st.integers(least.get(field, 1), high), field) for field, high in most.items()}
        args = getattr(Sampler(device=device, seed=data.draw(st.integers(0, 99)), **sizes), name)()
        optional = [field for field, default in args._field_defaults.items() if default is None]
        args = args._replace(**dict.fromkeys(data.draw(st.sets(st.sampled_from(optional)))))
        found = errors(name, args, backend)
        assert max(found.values()) <= TOLERANCE[torch.float32], found

    check()
