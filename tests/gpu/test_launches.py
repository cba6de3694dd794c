"""What a device is asked to do, counted on `meta`, which takes a GPU's paths and computes nothing."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from qtool.common.devices import to_host
from qtool.methods.cholesky import DenseFactor
from qtool.methods.gptq.algorithm import round_gptq
from qtool.methods.gptq.yaqa import round_yaqa
from qtool.methods.low_rank import factorize_low_rank
from qtool.numeric.affine import Affine
from qtool.numeric.catalog import FORMATS, named_format
from qtool.numeric.ggml_types import GGML_TYPES
from qtool.numeric.kernels import fusing

PLAIN = [named_format(name, group_size=FORMATS[name].group_size or 128) for name in FORMATS if "row" not in name]
EVERY_FORMAT = [
    *(format.for_peak(1.0) for format in PLAIN),
    *(format for format in GGML_TYPES.values() if format.bits < 16),
    Affine.of(4, 64, torch.bfloat16),
]


class Launches(TorchDispatchMode):
    """A wait for a result is an error on `meta`, so there is none in what this counts."""

    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        is_on_the_device = any(each.is_meta for each in tree_leaves(result) if torch.is_tensor(each))
        self.count += is_on_the_device and not operation.is_view and "empty" not in operation.name()
        return result

    def kernel(self, name, twin, first, *others, outputs=1):
        self.count += 1 + sum(not each.is_contiguous() for each in (first, *others) if isinstance(each, torch.Tensor))
        return first if name.startswith("round_") else first.new_empty(2, *first.shape[:2])


def dense_factor(count, width):
    with torch.device("meta"):
        order = torch.empty(count, width, dtype=torch.int64)
        parts = {"order": order, "lower": torch.empty(count, width, width), "pivots": torch.empty(count, width)}
    return DenseFactor(**parts, dampings=[0.1] * count, whole_groups=(16, 32, 64))


def gptq(weights, formats):
    return round_gptq(weights, dense_factor(*weights.shape[:2]), formats)


def yaqa(weights, formats):
    return round_yaqa(weights, dense_factor(*weights.shape[:2]), dense_factor(1, weights.shape[1]), formats)


def fast(weights, formats):
    factor = factorize_low_rank(weights[:, 0], weights[..., :128], [0.1] * len(weights), formats)
    return round_gptq(weights, factor, formats)


@pytest.mark.parametrize("rounding", [gptq, yaqa, fast])
@pytest.mark.parametrize(("matrices", "width"), [(1, 1024), (1, 4096), (8, 768)])
@pytest.mark.parametrize("format", EVERY_FORMAT, ids=str)
@pytest.mark.mostly_slow
def test_rounding_makes_few_launches(format, rounding, matrices, width, monkeypatch):
    with Launches() as launches:
        monkeypatch.setattr(fusing, "on_a_gpu", launches.kernel)
        rounding(torch.empty(matrices, width, width, device="meta"), [format] * matrices)
    assert 0 < launches.count / (matrices * width) <= 0.3


def test_tensors_of_any_dtype_come_to_the_host_together_and_whole(monkeypatch):
    tensors = [torch.arange(3, dtype=torch.uint8), torch.randn(3, 5).T, torch.tensor(2.5).bfloat16(), torch.empty(0, 2)]
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    found = to_host(tensors)
    monkeypatch.undo()
    torch.testing.assert_close(found, tensors, atol=0, rtol=0)
    assert found[0].data_ptr() != tensors[0].data_ptr()
