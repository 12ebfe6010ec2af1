"""Every backend of every op against the reference in float64: outputs, final states and all gradients."""

import pytest
import torch

from hf_longctx.ops.check import OPS, TOLERANCE, Sampler, errors
from tests.helpers import close

RECURRENT = ["selective_scan", "ssd", "delta_rule", "causal_conv"]
PER_TOKEN = {"u", "delta", "z", "x", "dt", "B", "C", "q", "k", "v", "g", "beta", "starts"}


def holds(name, args, backend, **options):
    found = errors(name, args, backend, **options)
    assert max(found.values()) <= TOLERANCE[args[0].dtype], found


def sample(name, device, **sizes):
    args = getattr(Sampler(device=device, **sizes), name)()
    return args._replace(lengths=None) if name == "causal_conv" else args


def tokens_of(args, part):
    return args._replace(**{f: a[:, part] for f, a in args._asdict().items() if f in PER_TOKEN and a is not None})


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", OPS)
def test_with_every_option(name, dtype, backend, device):
    holds(name, getattr(Sampler(device=device, dtype=dtype), name)(), backend)


@pytest.mark.parametrize("name", OPS)
def test_with_no_option(name, backend, device):
    args = sample(name, device, batch=1, groups=1)
    args = args._replace(**args._field_defaults)
    if name == "selective_scan":
        args = args._replace(delta=args.delta.abs() / 10)
    holds(name, args._replace(silu=False) if name == "causal_conv" else args, backend)


@pytest.mark.parametrize("length", [1, 255, 257])
@pytest.mark.parametrize("name", OPS)
def test_awkward_lengths(name, length, backend, device):
    if (backend, device) == ("triton", "cpu") and length > 1:
        length -= 192  # around the end of a span there too
    holds(name, sample(name, device, batch=1, groups=1, length=length, width=7, size=2), backend)


@pytest.mark.parametrize("name", OPS)
def test_sizes_above_one_tile(name, backend, device):
    size = {"ssd": 70, "delta_rule": 70, "causal_conv": 4}.get(name, 2)
    holds(name, sample(name, device, batch=1, groups=1, length=40, width=83, size=size), backend)


@pytest.mark.parametrize("fresh", [False, True])
@pytest.mark.parametrize("name", RECURRENT)
def test_one_token_without_gradients(name, fresh, backend, device):
    args = sample(name, device, length=1, width=37)
    starts = torch.tensor([[True], [False]], device=device)
    args = args._replace(state=None, starts=None) if fresh else args._replace(starts=starts)
    holds(name, args, backend, gradients=False)


@pytest.mark.parametrize("length", [1, 70])
def test_complex_scan(length, backend, device):
    args = Sampler(device=device, batch=1, length=length, width=9, size=3).selective_scan(torch.complex64)
    holds("selective_scan", args, backend, gradients=length > 1)


@pytest.mark.parametrize("name", OPS)
def test_strided_views(name, backend, device):
    def scattered(x):
        """The same values, with the axes in the opposite order in memory and gaps between them."""
        flipped = x.permute(*reversed(range(x.ndim)))
        return torch.stack([flipped] * 3, -1)[..., 1].permute(*reversed(range(x.ndim)))

    args = getattr(Sampler(device=device, length=40, size=3), name)()
    holds(name, type(args)(*(scattered(a) if isinstance(a, torch.Tensor) else a for a in args)), backend)


@pytest.mark.parametrize("name", ["selective_scan", "ssd"])
def test_a_state_that_lasts_through_many_spans(name, backend, device):
    length = {"selective_scan": 70, "ssd": 210}[name] if (backend, device) == ("triton", "cpu") else 1700
    args = sample(name, device, batch=1, groups=1, length=length, width=4, size=1)
    starts = torch.arange(length, device=device)[None] == length - 24
    holds(name, args._replace(A=args.A / 100, starts=starts), backend)


@pytest.mark.parametrize("rates", [(1e-2, 1e-2), (1e-3, 1e3)], ids=["slow", "slow after fast"])
@pytest.mark.parametrize("name", ["delta_rule"])
def test_the_delta_rule_over_many_chunks(name, rates, backend, device):
    args = sample(name, device, batch=1, groups=1, length=1100, width=4, size=6)
    position = torch.arange(1100, device=device)[None]
    g = args.g * torch.where(position % 50 == 3, rates[1], rates[0])[..., None]
    holds(name, args._replace(g=g, starts=position == 1076), backend)


def test_heads_that_programs_share_unevenly(backend, device):
    holds("ssd", sample("ssd", device, batch=1, groups=1, heads=13, length=20, width=4, size=2), backend)


def test_a_scan_with_many_states(backend, device):
    holds("selective_scan", sample("selective_scan", device, batch=1, groups=1, length=20, width=3, size=70), backend)


def test_states_that_last_for_very_different_times(backend, device):
    """Trained models have such rates. The slow states' gradients must not drown in the rounding of the fast ones."""
    args = sample("selective_scan", device, batch=1, groups=1, size=4)
    rates = -torch.tensor([1e-3, 1.0, 30.0, 1e6], device=device).expand_as(args.A)
    holds("selective_scan", args._replace(A=rates.contiguous()), backend)


@pytest.mark.parametrize("name", RECURRENT)
def test_no_gradient_reaches_another_document(name, backend, device):
    args = sample(name, device, batch=1, groups=1, length=40, size=3)
    args = args._replace(starts=torch.isin(torch.arange(40), torch.tensor([5, 27]))[None].to(device))
    leaves = [a.requires_grad_() for f, a in args._asdict().items() if f in PER_TOKEN - {"starts", "dt"}]
    for grad in torch.autograd.grad(OPS[name](args, backend)[0][:, 5:27].square().sum(), leaves):
        assert grad[:, 5:27].any() and not grad[:, :5].any() and not grad[:, 27:].any()


@pytest.mark.parametrize("name", ["selective_scan", "ssd"])
def test_steps_that_wipe_the_state_stay_finite(name, backend, device):
    args = sample(name, device, batch=1, groups=1, size=2)
    args = args._replace(A=args.A * 1e4)
    assert max(errors(name, args, backend).values()) < float("inf")


@pytest.mark.parametrize("name", RECURRENT)
def test_split_equals_whole(name, backend, device):
    args = sample(name, device, batch=1, length=100, size=3)
    wanted, wanted_state = OPS[name](args, backend)
    state, parts = args.state, []
    for begin, end in [(0, 37), (37, 38), (38, 40), (40, 100)]:
        y, state = OPS[name](tokens_of(args, slice(begin, end))._replace(state=state), backend)
        parts.append(y)
    close(torch.cat(parts, 1), wanted)
    close(state, wanted_state)


@pytest.mark.parametrize("name", RECURRENT)
def test_packed_equals_alone(name, backend, device):
    begins = [0, 1, 2, 32, 63, 64]
    args = sample(name, device, batch=1, groups=1, size=3)
    args = args._replace(starts=torch.isin(torch.arange(70), torch.tensor(begins))[None].to(device))
    packed, last = OPS[name](args, backend)
    for begin, end in zip(begins, [*begins[1:], 70]):
        alone, state = OPS[name](tokens_of(args, slice(begin, end))._replace(state=None, starts=None), backend)
        close(packed[:, begin:end], alone)
    close(last, state)


@pytest.mark.parametrize("name", OPS)
def test_deterministic(name, backend, device, monkeypatch):
    if (backend, device) == ("torch", "cuda"):
        pytest.skip("torch has no deterministic cumsum on CUDA")
    args = sample(name, device, batch=1, length=33, size=2)
    leaves = [a.requires_grad_() for a in args if isinstance(a, torch.Tensor) and a.is_floating_point()]

    def run():
        results = OPS[name](args, backend)
        return *results, *torch.autograd.grad(sum(r.square().sum() for r in results), leaves)

    torch.use_deterministic_algorithms(True)  # this also fills new tensors with NaN, which shows a missed store
    try:
        assert all(torch.equal(first, second) for first, second in zip(run(), run()))
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("name", OPS)
def test_offsets_past_32_bits(name, backend, device):
    """The stride fits in 32 bits, and the offsets of the later tokens do not. Untouched pages take no memory."""
    args = sample(name, device, batch=1, groups=1, length=40, size=2, dtype=torch.float32)
    x, stride = args[0], 1 << 26
    far = torch.empty(40 * stride, device=device).as_strided(x.shape, (0, stride, *x.stride()[2:])).copy_(x)
    assert 39 * stride > 2**31
    holds(name, type(args)(far, *args[1:]), backend)


@pytest.mark.parametrize(
    ("name", "field"), [("selective_scan", "delta"), ("ssd", "state"), ("causal_conv", "bias"), ("add_norm", "gate")]
)
def test_a_wrong_shape_is_refused_before_a_kernel_runs(name, field):
    args = sample(name, "cpu")
    with pytest.raises(ValueError, match=f"{field} must be"):
        OPS[name](args._replace(**{field: getattr(args, field)[..., 1:]}))
