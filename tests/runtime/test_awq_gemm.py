import pytest
import torch

import qtool

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def rounded_linear(inputs, outputs, group_size):
    """A layer whose weights lie on a 4-bit grid, with that grid's scales and zero points."""
    torch.manual_seed(0)
    shape = outputs, inputs // group_size
    scales, zeros = 2.0 ** torch.randint(-7, -3, shape), torch.randint(16, shape).float()
    codes = torch.randint(16, (*shape, group_size))
    layer = torch.nn.Linear(inputs, outputs, bias=False).half()
    layer.weight.data = ((codes - zeros[..., None]) * scales[..., None]).flatten(1).half()
    return layer, scales.half(), zeros.half()


def llm_awq(inputs, outputs, group_size):
    from awq.modules.linear.gemv_fast import WQLinear_GEMVFast

    layer, scales, zeros = rounded_linear(inputs, outputs, group_size)
    packed = WQLinear_GEMVFast.from_linear(layer, 4, group_size, scales=scales, zeros=zeros)
    return layer.weight.data.float(), {name: getattr(packed, name) for name in ("qweight", "scales", "qzeros")}


def autoawq(inputs, outputs, group_size):
    from awq.modules.linear.gemm import WQLinear_GEMM

    layer, scales, zeros = rounded_linear(inputs, outputs, group_size)
    packed = WQLinear_GEMM.from_linear(layer, 4, group_size, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
    return layer.weight.data.float(), {name: getattr(packed, name) for name in ("qweight", "scales", "qzeros")}


def test_the_reported_case_is_finite_repeatable_and_right():
    from awq.modules.linear.gemv_fast import pack_intweight

    torch.manual_seed(0)
    codes, x = torch.randint(16, (4096, 1024), dtype=torch.int32), torch.randn(512, 1024).half()
    qweight, scales, zeros = pack_intweight(codes, 4, 64), torch.randn(32, 4096).half(), torch.randn(32, 4096).half()
    assert (qweight.dtype, qweight.shape) == (torch.int16, (1024, 1024))
    product = qtool.awq_gemm(x, qweight, scales, zeros)
    weight = codes.T * scales.float().repeat_interleave(32, 0) + zeros.float().repeat_interleave(32, 0)
    assert product.isfinite().all()
    assert torch.equal(product, qtool.awq_gemm(x, qweight, scales, zeros))
    torch.testing.assert_close(product, (x.float() @ weight).half(), atol=1e-2, rtol=1e-3)


@pytest.mark.parametrize("pack", [autoawq, llm_awq])
@pytest.mark.parametrize(("inputs", "group_size"), [(192, 32), (576, 64), (128, 128), (2048, 128)])
def test_what_autoawq_packed_multiplies_as_the_float_weights_do(pack, inputs, group_size):
    weight, parts = pack(inputs, 96, group_size)
    x = torch.randn(2, 3, inputs)
    torch.testing.assert_close(qtool.awq_gemm(x, **parts, group_size=group_size), x @ weight.T, atol=1e-4, rtol=1e-4)


def test_padded_scales_that_fit_several_group_sizes_are_not_guessed():
    _, parts = llm_awq(1024, 8, 256)
    with pytest.raises(qtool.InputError, match=r"128 or 256 or 512 or 1024.*Pass `group_size`"):
        qtool.awq_gemm(torch.ones(1, 1024), **parts)


@pytest.mark.parametrize("pack", [autoawq, llm_awq])
@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("scales", lambda t: t.to("meta")),
        ("qweight", lambda t: t.long()),
        ("qweight", lambda t: t.flatten()),
        ("qzeros", lambda t: t.to(torch.uint8)),
        ("qzeros", lambda t: t[:-1]),
        ("scales", lambda t: t[:, :-1]),
        ("scales", lambda t: t * torch.nan),
        ("x", lambda t: t[:, :64]),
        ("x", lambda t: t.int()),
        ("x", lambda t: t * 60000),
        ("group_size", lambda _: 64),
    ],
)
def test_a_wrong_argument_is_named(pack, name, spoil):
    arguments = {"x": torch.ones(2, 128).half(), "group_size": 32, **pack(128, 32, 32)[1]}
    with pytest.raises(qtool.InputError, match=f"`{name}`"):
        qtool.awq_gemm(**arguments | {name: spoil(arguments[name])})
