import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from tests.helpers import DEVICE, close, gradients, same_gradients, tiny, tokens


@pytest.mark.parametrize(
    ("kind", "compiler"),
    [("decoder", "aot_eager"), ("hybrid", "aot_eager"), ("hybrid", "inductor"), ("delta", "aot_eager")],
)
@pytest.mark.slow
def test_one_graph_serves_every_length(kind, compiler):
    torch.compiler.reset()
    mixers = {"mixers": ["deltanet", "none", "parallel", "short_conv"], "norm_type": "offset_rms"}
    model, counter = tiny(kind, **mixers if kind == "delta" else {}).train(), CompileCounterWithBackend(compiler)
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    for length, document in [(41, 9), (70, 70), (99, 31), (35, 3)]:
        ids = tokens(1, length)
        batch = {"input_ids": ids, "labels": ids, "position_ids": torch.arange(length, device=DEVICE)[None] % document}
        found, wanted = compiled(**batch).loss, model(**batch).loss
        close(found, wanted)
        same_gradients(gradients(model, found), gradients(model, wanted))
    assert counter.frame_count == 2  # for the first length, and then for any
