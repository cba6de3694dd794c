"""Plain modules of odd shapes."""

import copy
import pickle

import pytest
import torch
from safetensors.torch import load_file, save_file
from small_models import build, stack, token_ids
from torch import nn

import qtool
from qtool.runtime.linear import PackedLinear

pytestmark = pytest.mark.filterwarnings("error::qtool.QtoolWarning")

# The largest relative error of the output.
METHODS = {
    "int4": 0.12, "int8": 0.01, "nf4": 0.12, "fp8": 0.04, "fp8-480": 0.04, "fp8-channel": 0.04, "fp8-block": 0.05,
    "fp6": 0.08, "fp12": 0.003, "awq": 0.12, "gptq": 0.12,
}  # fmt: skip


def quantized(module, method, **flags):
    first = next(part for part in module.modules() if isinstance(part, nn.Linear))
    samples = [torch.randn(64, first.in_features, dtype=first.weight.dtype) for _ in range(2)]
    return qtool.quantize_module(module, method, calibration=iter(samples), **flags)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_packs_every_odd_layer_of_a_copy(method):
    module, x = stack(), torch.randn(10, 10)
    before = copy.deepcopy(module.state_dict())
    result = quantized(module, method)
    assert [type(layer) for layer in result[::2]] == [PackedLinear] * 3
    assert module.training and all(torch.equal(before[key], value) for key, value in module.state_dict().items())
    expected, found = module(x), result(x)
    assert 0 < (found - expected).norm() < METHODS[method] * expected.norm()

    comparison = qtool.compare(module, result, x)
    assert comparison.same_weights
    assert comparison.mse == pytest.approx(nn.functional.mse_loss(found, expected).item(), rel=1e-4)
    assert comparison.max_abs == pytest.approx((found - expected).abs().max().item())
    assert list(comparison.by_submodule) == list("012345")
    assert all(0 < part.mse < (2 * METHODS[method]) ** 2 for part in comparison.by_submodule.values())


@pytest.mark.parametrize("method", METHODS)
def test_comparing_with_another_initialisation_warns(method):
    with pytest.warns(qtool.QtoolWarning, match="same weights"):
        assert not qtool.compare(stack(1), quantized(stack(0), method), (torch.randn(10, 10),)).same_weights


@pytest.mark.parametrize("method", METHODS)
def test_a_module_on_meta_is_packed_on_meta_and_takes_saved_weights(method):
    shell = qtool.quantize_module(stack().to("meta"), method)
    real, x = quantized(stack(), method), torch.randn(3, 10)
    assert all(tensor.is_meta for tensor in shell.state_dict().values())
    assert shell(x.to("meta")).shape == (3, 40)
    assigned = copy.deepcopy(shell)
    assigned.load_state_dict(real.state_dict(), assign=True)
    shell.to_empty(device="cpu").load_state_dict(real.state_dict())
    assert torch.equal(shell(x), real(x)) and torch.equal(assigned(x), real(x))


@pytest.mark.parametrize("widths", [(10, 20, 30, 40), (128, 96, 64, 16)], ids=["decoded", "kernels"])
@pytest.mark.parametrize("method", ["int4", "int8", "nf4", "fp6", "awq"])
def test_it_moves_copies_and_survives_safetensors(method, widths, tmp_path):
    result, x = quantized(stack(0, widths), method), torch.randn(5, widths[0])
    expected = result(x)
    save_file(result.state_dict(), tmp_path / "state")
    restored = quantized(stack(1, widths), method)
    restored.load_state_dict(load_file(tmp_path / "state"))
    for twin in (restored, copy.deepcopy(result), pickle.loads(pickle.dumps(result)), result.to("cpu")):
        assert torch.equal(twin(x), expected)
    for dtype in (torch.bfloat16, torch.float16, torch.float64):
        moved = copy.deepcopy(result).to(dtype)
        assert moved(x.to(dtype)).dtype == dtype
        assert (moved(x.to(dtype)) - expected).norm() < 0.03 * expected.norm()
        assert all(
            torch.equal(moved.state_dict()[f"0.{k}"], result.state_dict()[f"0.{k}"]) for k in ("codes", "scales")
        )
    with pytest.raises(RuntimeError, match="does not fit"):
        quantized(stack(0, widths), "fp12").load_state_dict(result.state_dict())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("scheme", "rows", "columns", "kernel"),
    [
        ("{type: int4}", 80, 128, "planes"),
        ("{type: int4, symmetric: true, group_size: 32}", 16, 96, "planes"),
        ("{type: int8, group_size: 256}", 208, 256, "planes"),
        ("{type: int8, symmetric: true}", 48, 192, "planes"),
        ("{type: int4}", 24, 128, "codes"),
        ("{type: int8, symmetric: true, granularity: channel}", 7, 112, "signed"),
        ("{type: int8, symmetric: true, granularity: channel}", 7, 100, "codes"),
        ("{type: int8, symmetric: true, granularity: channel}", 7, 104, "codes"),
        ("{type: fp8, granularity: block}", 3000, 400, "codes"),
    ],
)
def test_kernels_equal_the_decoded_product_and_are_kept_from_unsafe_shapes(
    scheme, rows, columns, kernel, dtype, tmp_path
):
    (tmp_path / "r.yaml").write_text(f"scheme: {scheme}")
    torch.manual_seed(0)
    layer = nn.Linear(columns, rows, dtype=dtype)
    result = qtool.quantize_module(layer, recipe=tmp_path / "r.yaml")
    weight = result.format.quantize(layer.weight.detach()).decode()
    assert (kernel if dtype == torch.bfloat16 else "codes") in dict(result.named_buffers())
    assert torch.equal(result.packed.decode(), weight)
    for shape in ((columns,), (0, columns), (2, 5, columns), (4, 5, columns)):
        x = torch.randn(shape, dtype=dtype, requires_grad=True)
        tolerance = 10 * torch.finfo(dtype).eps
        torch.testing.assert_close(result(x).float(), x.float() @ weight.T + layer.bias, atol=tolerance, rtol=tolerance)
    result(x).relu_().neg().add(result(x).relu()).add(result(x)).sum().backward()
    torch.testing.assert_close(x.grad[0, 0].float(), weight.sum(0), atol=5 * tolerance, rtol=5 * tolerance)


def test_nothing_is_left_float_in_silence():
    module = nn.Sequential(nn.Conv1d(4, 4, 3), nn.Linear(8, 8))
    with pytest.warns(qtool.QtoolWarning, match=r"0\.weight .*Conv1d"):
        result = qtool.quantize_module(module)
    assert [entry.name for entry in result.qtool_tensors if entry.quantized] == ["1.weight"]
    assert all(entry.reason for entry in qtool.quantize_module(module, skip="0").qtool_tensors if not entry.quantized)


def test_layers_with_their_own_behaviour_keep_it():
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    torch.manual_seed(0)
    shared, hooked = nn.Linear(16, 16), nn.Linear(16, 16)
    hooked.register_forward_hook(lambda module, args, output: -output)
    encoder = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    module = nn.Sequential(Doubling(16, 16), shared, hooked, shared, encoder).eval()
    x = torch.randn(2, 5, 16)
    result = qtool.quantize_module(module, "int8", skip="in_proj_weight")
    assert result[1] is result[3]
    assert [name for name, parameter in result.named_parameters() if parameter.dim() > 1] == [
        "4.self_attn.in_proj_weight"
    ]
    assert 0 < qtool.compare(module, result, x).max_abs < 0.05
    with pytest.raises(qtool.InputError, match="in place"):
        result[1].weight.mul_(2)


def test_awq_does_not_fold_through_a_clamp_that_its_scales_would_reach():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(32, 64), nn.Hardtanh(-400, 400), nn.Linear(64, 32))
    module[0].weight.data *= torch.logspace(-3, 1.5, 64)[:, None]
    x = torch.randn(64, 32)
    result = qtool.quantize_module(module, "awq", calibration=[x])
    assert (result(x) - module(x)).norm() < 0.15 * module(x).norm()


def test_a_language_model_is_a_module_too():
    model, inputs = build(), {"input_ids": token_ids(), "use_cache": False}
    plain, scaled = (
        qtool.compare(model, qtool.quantize_module(model, method, calibration=[inputs], skip=["embed_tokens"]), inputs)
        for method in ("int4", "awq")
    )
    assert scaled.mse < 0.8 * plain.mse
    tables = qtool.quantize_module(model, "embedding-int8", skip="layers")
    assert not any(parameter.shape == (512, 128) for parameter in tables.parameters())
    assert qtool.compare(model, tables, inputs).same_weights


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: qtool.quantize_module(stack(), "awq"), "calibration"),
        (lambda: qtool.quantize_module(stack(), "awq", calibration=[torch.ones(2, 3)]), "calibration inputs"),
        (lambda: qtool.quantize_module(stack(), groupsize=8), "group_size"),
        (lambda: qtool.quantize_module(nn.ReLU()), "Nothing would be quantized"),
        (lambda: qtool.quantize_module(qtool.quantize_module(stack())), "already quantized"),
        (
            lambda: qtool.quantize_module(stack().apply(lambda m: [p.data.fill_(torch.nan) for p in m.parameters()])),
            "0.weight` holds NaN",
        ),
        (lambda: qtool.compare(stack(), stack(0, (10, 5)), torch.ones(1, 10)), "different shapes"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(qtool.InputError, match=message):
        call()
