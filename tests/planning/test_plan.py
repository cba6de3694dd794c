from types import SimpleNamespace

import pytest
import torch
from folders import edit_config
from safetensors.torch import load_file, save_file
from small_models import QUICK

import qtool
from qtool.storage.checkpoint import Checkpoint


def plan(source, method="int4", **flags):
    return qtool.quantize(source, method, device="meta", **flags)


def floats(report):
    return {entry.name: entry.reason for entry in report.tensors if not entry.quantized}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_plan_reads_no_weights_and_foretells_the_size(source_of, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "read", lambda *args: pytest.fail("read a weight"))
        planned = plan(source_of(), "awq")
    assert not list(tmp_path.iterdir())
    assert planned.evaluation is None
    assert {entry.name for entry in planned.tensors} == set(load_file(source_of() / "model.safetensors"))
    assert all(floats(planned).values())
    assert planned.source_bytes == (source_of() / "model.safetensors").stat().st_size
    assert planned.bits_per_weight == pytest.approx(4 + (32 + 4) / 128, abs=0.01)
    qtool.quantize(source_of(), "int4", no_eval=True)
    assert planned.output_bytes == (tmp_path / "out/model.safetensors").stat().st_size


@pytest.mark.parametrize(("width", "size", "layout"), [(192, 64, "compressed-tensors"), (200, 32, "qtool")])
def test_the_default_group_size_falls_and_says_so(width, size, layout, source_of):
    report = plan(source_of(intermediate_size=width))
    assert {entry.scheme for entry in report.tensors if entry.quantized} == {f"int4, groups of {size}"}
    assert report.format == layout
    assert f"Groups are {size} wide" in report.notes[0]


def test_a_chosen_group_size_that_does_not_fit_is_refused(source_of):
    with pytest.raises(qtool.InputError, match=r"layers\.0\.mlp\.down_proj \(192\).*Sizes that fit: 64, 32"):
        plan(source_of(intermediate_size=192), group_size=128)
    assert plan(source_of(intermediate_size=192), group_size=128, format="qtool").ok


@pytest.mark.parametrize(
    ("model_type", "method", "layout", "cause"),
    [
        ("gpt2", "int4", "compressed-tensors", "Conv1D"),
        ("gpt_neox", "int4", "awq", "activation scales"),
        ("llama", "int8", "awq", "only asymmetric int4"),
        ("llama", "int4", "bitsandbytes", "only nf4"),
        ("llama", "nf4", "compressed-tensors", "no nf4"),
    ],
)
def test_a_wrong_layout_is_refused(model_type, method, layout, cause, source_of):
    with pytest.raises(qtool.InputError, match=cause):
        plan(source_of(model_type), method, format=layout)


def test_skipping_one_of_a_fused_set_skips_the_set(source_of):
    left = floats(plan(source_of(), skip=["layers.1.*.k_proj"]))
    assert "skipped by" in left["model.layers.1.self_attn.k_proj.weight"]
    assert "fuses it with k_proj" in left["model.layers.1.self_attn.q_proj.weight"]
    assert "model.layers.0.self_attn.q_proj.weight" not in left


def test_a_fused_set_takes_its_finest_scheme(source_of, tmp_path):
    (tmp_path / "r.yaml").write_text("scheme: {type: int4}\nrules: [{match: v_proj, scheme: {type: int8}}]")
    eight = {e.name.split(".")[-2] for e in plan(source_of(), recipe="r.yaml").tensors if "int8" in (e.scheme or "")}
    assert eight == {"q_proj", "k_proj", "v_proj"}


@pytest.mark.parametrize(
    ("pattern", "message"), [("dwn_proj", "mean 'down_proj'"), ("proj", "no module"), ("*", "Nothing")]
)
def test_useless_patterns_are_refused(pattern, message, source_of):
    with pytest.raises(qtool.InputError, match=message):
        plan(source_of(), skip=[pattern])


def test_a_tied_head_in_the_file_is_stored_once(source, tmp_path):
    tensors = load_file(source / "model.safetensors")
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}, source / "model.safetensors")
    report = qtool.quantize(source, "int4", **QUICK)
    assert "stored once" in floats(report)["lm_head.weight"]
    assert "lm_head.weight" not in load_file(tmp_path / "out/model.safetensors")


def test_side_files_are_copied_or_left_out_for_a_reason(source, tmp_path):
    (tmp_path / "licence").write_text("Free.")
    (source / "LICENSE").symlink_to(tmp_path / "licence")
    for name in ("pytorch_model.bin", "onnx/model.onnx", "onnx/config.json", "additional_chat_templates/tool.jinja"):
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text("x")
    report = qtool.quantize(source, "int4", no_eval=True)
    assert set(report.left_out) == {"pytorch_model.bin", "onnx/"}
    for name in (
        "LICENSE",
        "additional_chat_templates/tool.jinja",
        "generation_config.json",
        "chat_template.jinja",
        "tokenizer.json",
    ):
        assert not (tmp_path / "out" / name).is_symlink()
        assert (tmp_path / "out" / name).read_bytes() == (source / name).read_bytes()


def edit_weights(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


UP = "model.layers.1.mlp.up_proj.weight"
BROKEN_SOURCES = {
    "cut short": lambda f: (f / "model.safetensors").write_bytes((f / "model.safetensors").read_bytes()[:-9]),
    "Git LFS": lambda f: (f / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n"),
    "pytorch_model.bin is damaged": lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"),
    "no config.json": lambda f: (f / "config.json").unlink(),
    "not valid JSON": lambda f: (f / "config.json").write_text("{"),
    "model type 'mine'": lambda f: edit_config(f, model_type="mine"),
    "no weights for embeddings": lambda f: edit_config(f, model_type="vit"),
    "calls for": lambda f: edit_config(f, intermediate_size=64),
    "already quantized": lambda f: edit_config(f, quantization_config={"quant_method": "awq"}),
    f"no weights for {UP}": lambda f: edit_weights(f, lambda tensors: tensors.pop(UP)),
    f"{UP} in .*model.safetensors holds NaN": lambda f: edit_weights(f, lambda t: t[UP][3, 5].fill_(torch.nan)),
    "tokenizer": lambda f: [path.unlink() for path in f.glob("tokenizer*")],
}


@pytest.mark.parametrize("message", BROKEN_SOURCES)
def test_a_broken_source_is_named_and_nothing_is_published(message, source, tmp_path):
    BROKEN_SOURCES[message](source)
    with pytest.raises(qtool.InputError, match=message):
        qtool.quantize(source, "int4", **QUICK)
    assert list(tmp_path.iterdir()) == [source]


def test_a_run_that_cannot_fit_is_refused_at_the_start(source, tmp_path, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=10**8))
    assert any("GB of memory" in note for note in plan(source).notes)
    with pytest.raises(qtool.MachineError, match=r"there are 0.1 GB: lower --seq-len, or pass --no-eval"):
        qtool.quantize(source, "int4", **QUICK)
    assert list(tmp_path.iterdir()) == [source]


def test_a_finished_run_needs_no_memory(source, monkeypatch):
    qtool.quantize(source, "int4", **QUICK)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=10**8))
    assert "nothing was done" in qtool.quantize(source, "int4", **QUICK).notes[-1]
    notes = "".join(qtool.quantize(source, "int4", **QUICK | {"device": "meta"}).notes)
    assert "nothing to do" in notes and "of memory" not in notes
