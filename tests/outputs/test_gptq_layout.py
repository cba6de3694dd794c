"""The GPTQ layout. GPTQModel is too heavy for the usual environment, so its test is skipped where it is absent."""

import pytest
import torch
import transformers
from folders import failures
from safetensors.torch import load_file, save_file
from small_models import DENSE, QUICK, token_ids

import qtool
from qtool.storage.source import open_source


def written(bits, source, tmp_path, **flags):
    (tmp_path / "recipe.yaml").write_text(f"scheme: {{type: int{bits}, group_size: 32}}\nrounding: compensated")
    flags |= {"recipe": tmp_path / "recipe.yaml", "samples": 4, "max_kl": 10, **QUICK}
    return qtool.quantize(source, output=tmp_path / "out", format="gptq", **flags)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.mostly_slow
def test_the_decoder_for_other_tools_gptq_folders_reads_the_same_weights(bits, source_of, tmp_path):
    report = written(bits, source_of(), tmp_path)
    assert ("vllm" in report.runs_on) == (bits >= 4) and not failures(qtool.verify(tmp_path / "out", quick=True))
    (tmp_path / "out/qtool-report.json").unlink()  # or it is refused as a source
    layer = "model.layers.1.mlp.down_proj"
    decoded = open_source(tmp_path / "out").checkpoint.read(f"{layer}.weight")
    torch.testing.assert_close(decoded.float(), qtool.load(tmp_path / "out").get_submodule(layer).packed.decode())


@pytest.mark.parametrize(("layout", "part"), [("gptq", "g_idx"), ("compressed-tensors", "weight_g_idx")])
def test_a_g_idx_that_the_config_does_not_announce_is_never_ignored(layout, part, source_of, tmp_path):
    qtool.quantize(source_of(), "int4", tmp_path, format=layout, group_size=32, no_eval=True)
    (tmp_path / "qtool-report.json").unlink()
    layer = "model.layers.1.mlp.down_proj"
    tensors = load_file(tmp_path / "model.safetensors")
    weight = qtool.load(tmp_path).get_submodule(layer).packed.unpack()
    contiguous = torch.arange(weight.codes.shape[1], dtype=torch.int32) // 32

    save_file(tensors | {f"{layer}.{part}": contiguous}, tmp_path / "model.safetensors")
    assert torch.equal(qtool.load(tmp_path).get_submodule(layer).packed.decode(), weight.decode())

    save_file(tensors | {f"{layer}.{part}": contiguous.flip(0)}, tmp_path / "model.safetensors")
    expected = weight.format.decode(weight.codes, {name: grid.flip(1) for name, grid in weight.grid.items()})
    assert torch.equal(open_source(tmp_path).checkpoint.read(f"{layer}.weight"), expected)
    with pytest.raises(qtool.InputError, match="g_idx"):
        qtool.load(tmp_path)
    assert "g_idx" in "".join(failures(qtool.verify(tmp_path, against=source_of(), **QUICK)).values())


@pytest.mark.parametrize(("bits", "skip"), [(2, []), (3, []), (4, []), (4, ["o_proj"]), (8, [])])
@torch.no_grad()
def test_gptqmodel_gives_the_logits_that_qtool_evaluates(bits, skip, source_of, tmp_path):
    pytest.importorskip("gptqmodel")
    written(bits, source_of("qwen3", torch.float16), tmp_path, skip=skip)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", device_map="cpu")
    expected = qtool.load(tmp_path / "out").float()(token_ids()).logits
    assert (theirs(token_ids()).logits - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize(
    ("model_type", "changes", "flags", "message"),
    [
        ("llama", {}, ["--method", "nf4"], "only integers"),
        ("llama", {}, ["--skip", "layers.0"], "in every block"),
        ("mixtral", DENSE, [], "a dense model's blocks"),
    ],
)
def test_what_its_loaders_would_get_wrong_is_refused(model_type, changes, flags, message, command, source_of):
    done = command("plan", source_of(model_type, **changes), "--format", "gptq", *flags)
    assert (done.code, message in done.err) == (2, True), done.err
