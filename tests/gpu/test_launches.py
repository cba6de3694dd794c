"""What a device is asked to do, counted on `meta`, which takes a GPU's paths and computes nothing."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from qtool.common.devices import to_host
from qtool.methods.cholesky import Factor
from qtool.methods.gptq.algorithm import round_gptq
from qtool.methods.gptq.yaqa import round_yaqa
from qtool.numeric.catalog import named_format
from qtool.numeric.kernels import fusing

INT4 = named_format("int4", group_size=128)


class Launches(TorchDispatchMode):
    """A wait for a result is an error on `meta`, so there is none in what this counts."""

    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.count += not operation.is_view and "empty" not in operation.name()
        return operation(*args, **kwargs or {})

    def kernel(self, name, twin, first, *others):
        self.count += 1 + sum(not each.is_contiguous() for each in (first, *others) if isinstance(each, torch.Tensor))
        return first if name == "round_columns" else first.new_empty(2, *first.shape[:2])


def launches_for_a_column(rounding, matrices, width, monkeypatch):
    def factor(count):
        with torch.device("meta"):
            parts = torch.empty(count, width, dtype=torch.int64), torch.empty(count, width, width)
            return Factor(*parts, torch.empty(count, width), [0.1] * count)

    factors = (factor(matrices), factor(1)) if rounding is round_yaqa else (factor(matrices),)
    with Launches() as launches:
        monkeypatch.setattr(fusing, "on_a_gpu", launches.kernel)
        rounding(torch.empty(matrices, width, width, device="meta"), *factors, [INT4] * matrices)
    return launches.count / (matrices * width)


@pytest.mark.parametrize("rounding", [round_gptq, round_yaqa])
@pytest.mark.parametrize(("matrices", "width"), [(1, 512), (1, 4096), (8, 768)])
def test_rounding_makes_few_launches(rounding, matrices, width, monkeypatch):
    assert launches_for_a_column(rounding, matrices, width, monkeypatch) <= 0.3


def test_tensors_of_any_dtype_come_to_the_host_together_and_whole(monkeypatch):
    tensors = [torch.arange(3, dtype=torch.uint8), torch.randn(3, 5).T, torch.tensor(2.5).bfloat16(), torch.empty(0, 2)]
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    found = to_host(tensors)
    monkeypatch.undo()
    torch.testing.assert_close(found, tensors, atol=0, rtol=0)
    assert found[0].data_ptr() != tensors[0].data_ptr()
