"""A linear layer with one matrix for each group of rows, as experts need."""

import torch
import torch.nn.functional as F
from torch import Tensor

_ALIGNMENT = 16  # bytes that torch's grouped product needs each row to be a multiple of


def grouped_linear(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """x is (rows, inputs), and weight (groups, outputs, inputs). Group i's rows end at `ends[i]`, an int32."""
    device = x.device.type
    if torch.is_autocast_enabled(device) and x.dtype != torch.float64:  # autocast does not know the grouped product
        x, weight = (t.to(torch.get_autocast_dtype(device)) for t in (x, weight))
    if _has_grouped_product(x, weight):
        return F.grouped_mm(x, weight.mT, offs=ends)
    sizes = ends.diff(prepend=ends.new_zeros(1)).tolist()
    return torch.cat([F.linear(rows, matrix) for rows, matrix, size in zip(x.split(sizes), weight, sizes) if size])


def _has_grouped_product(x: Tensor, weight: Tensor) -> bool:
    if any(side * weight.itemsize % _ALIGNMENT for side in weight.shape[1:]):
        return False
    if x.is_cuda:
        is_recent = not torch.version.hip and torch.cuda.get_device_capability(x.device)[0] >= 8
        return is_recent and x.dtype == torch.bfloat16
    # On a CPU it is a loop that visits the empty groups too, and it cannot be compiled in float32.
    is_worthwhile = x.is_cpu and len(x) >= len(weight) and not torch.compiler.is_compiling()
    return is_worthwhile and x.dtype != torch.float64 and weight.data_ptr() % _ALIGNMENT == 0
