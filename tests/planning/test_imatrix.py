"""llama.cpp's importance matrix, in and out, against llama-imatrix, llama-quantize and hooks on the stock model."""

import struct
from dataclasses import replace
from functools import cache, partial
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch
from laptop_models import family_model
from llama_cpp import needs_llama_cpp, run
from safetensors.torch import save_file
from small_models import WIDE, build, save, tokenizer
from templates import with_own_template

import qtool
from qtool.common.errors import InputError
from qtool.inputs.builtin import builtin_text
from qtool.planning.float_model import FloatModel
from qtool.planning.imatrix import Importance, imatrix_writer, read_imatrix
from qtool.planning.plan import plan_job
from qtool.schema.options import QuantizeOptions

TEXT = builtin_text("calibration")[:900].replace("\\", "").strip()
CHUNK = 64
CHUNKS = 2
FAMILIES = ["llama", "phi3", "qwen3_moe", "qwen3.5", "granite4_hybrid", "deepseek_v3", "llama3"]


def opened(source, **flags) -> FloatModel:
    return plan_job(source, QuantizeOptions(method="int8", no_eval=True, device="cpu", **flags)).model


@torch.no_grad()
def hooked(model):
    """The sum of x² and the token count at each layer of the stock model, whose experts are stacked."""
    found = {}

    def add(name, inputs):
        rows = inputs.flatten(0, -2)
        if len(rows):
            found[name] = Importance(rows.square().sum(0), float(len(rows)))

    def add_experts(name, module, arguments):
        states, chosen, _ = arguments
        for expert, weight in enumerate(module.gate_up_proj):
            own = states[(chosen == expert).any(1)]
            gate, up = (own @ weight.T).chunk(2, 1)
            for side, inputs in {"gate": own, "up": own, "down": torch.nn.functional.silu(gate) * up}.items():
                add(f"{name}.{expert}.{side}_proj", inputs)

    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda _, arguments, name=name: add(name, arguments[0]))
        elif name.endswith(".experts"):
            module.register_forward_pre_hook(lambda module, arguments, name=name: add_experts(name, module, arguments))
    model(torch.tensor(tokenizer()(TEXT).input_ids[: CHUNK * CHUNKS]).view(CHUNKS, CHUNK), use_cache=False)
    return found


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    """A family's source, its float GGUF, llama-imatrix's files of that, and what hooks find on the same tokens."""

    @cache
    def make(family):
        folder = tmp_path_factory.mktemp("imatrix")
        model, source, floats = with_own_template(family, folder)
        (text := folder / "text.txt").write_text(TEXT)
        flags = ["-f", text, "-c", CHUNK, "-b", CHUNK, "--chunks", CHUNKS, "-t", 1, "--process-output"]
        run("llama-imatrix", "-m", floats, *flags, "-o", folder / "gguf.dat")
        run("llama-imatrix", "-m", floats, *flags, "-o", folder / "legacy.gguf", "--output-format", "dat")
        expected = hooked(model)
        if model.config.tie_word_embeddings and "token_embd.weight.counts" not in tensors_of(folder / "gguf.dat"):
            del expected["lm_head"]  # older builds do not measure a tied head
        return SimpleNamespace(folder=folder, source=source, floats=floats, expected=expected)

    return make


def mean(importance):
    return importance.sums / importance.tokens


def is_close(found, expected):
    """llama.cpp computes with fp16 weights."""
    return (found - expected).norm() < 0.01 * expected.norm()


def tensors_of(file):
    return {tensor.name: torch.tensor(np.array(tensor.data)) for tensor in gguf.GGUFReader(file).tensors}


@needs_llama_cpp
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.mostly_slow
def test_both_of_llama_imatrix_s_formats_give_each_layer_s_own_inputs(family, measured):
    case = measured(family)
    expected = {name: each for name, each in case.expected.items() if not name.endswith("kv_b_proj")}
    plain = opened(case.source)
    if "lm_head" in expected and "lm_head.weight" in plain.outline.tied_keys:
        expected["model.embed_tokens"] = expected.pop("lm_head")
    for model in (plain, opened(case.source, template=case.floats)):
        current = read_imatrix(case.folder / "gguf.dat", model)
        assert {name: each.tokens for name, each in current.items()} == {n: e.tokens for n, e in expected.items()}
        for found in (current, read_imatrix(case.folder / "legacy.gguf", model)):
            assert found.keys() == expected.keys()
            assert [name for name in found if not is_close(mean(found[name]), mean(expected[name]))] == []


@needs_llama_cpp
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.mostly_slow
def test_a_written_file_has_what_llama_imatrix_measures(family, measured, tmp_path):
    case = measured(family)
    imatrix_writer(opened(case.source))(file := tmp_path / "new/own.gguf", case.expected, CHUNKS, CHUNK)
    ours = tensors_of(file)
    theirs = tensors_of(case.folder / "gguf.dat")
    assert {name for name in theirs if name.endswith("in_sum2") and "ffn_gate_inp" not in name} <= ours.keys()
    compared = [name for name in ours if "attn_k_b" not in name and "attn_v_b" not in name]
    assert [name for name in compared if not is_close(ours[name].flatten(), theirs[name].flatten())] == []
    assert list(file.parent.iterdir()) == [file] and str(tmp_path.parent).encode() not in file.read_bytes()
    run("llama-quantize", "--imatrix", file, case.floats, tmp_path / "rounded.gguf", "IQ2_XXS", 1)


@needs_llama_cpp
def test_llama_quantize_rounds_with_a_written_file_as_with_its_own(tmp_path):
    _, source, floats = with_own_template("llama", tmp_path, **WIDE)
    (text := tmp_path / "text.txt").write_text(TEXT)
    run("llama-imatrix", "-m", floats, "-f", text, "-c", CHUNK, "-t", 1, "-o", tmp_path / "theirs.gguf")
    model = opened(source)
    imatrix_writer(model)(tmp_path / "ours.gguf", read_imatrix(tmp_path / "theirs.gguf", model), CHUNKS, CHUNK)

    def rounded(*flags):
        run("llama-quantize", *flags, floats, tmp_path / "rounded.gguf", "Q3_K_M", 1)
        return [tensor.numpy().tobytes() for tensor in tensors_of(tmp_path / "rounded.gguf").values()]

    assert rounded("--imatrix", tmp_path / "ours.gguf") == rounded("--imatrix", tmp_path / "theirs.gguf") != rounded()


def drawn(model):
    layers = model.outline.layers
    return {name: Importance(torch.rand(each.columns), 7.0) for name, each in layers.items() if each.kind == "linear"}


def written(folder, family="mixtral", leaves_out=(), **changes):
    model = opened(save(family_model(family, **changes), folder / "source"))
    importance = {name: each for name, each in drawn(model).items() if not any(part in name for part in leaves_out)}
    imatrix_writer(model)(folder / "imatrix.gguf", importance, CHUNKS, CHUNK)
    return model, folder / "imatrix.gguf", importance


def legacy(file, entries):
    parts = (
        struct.pack("<i", len(name)) + name.encode() + struct.pack(f"<ii{len(values)}f", 2, len(values), *values)
        for name, values in entries.items()
    )
    file.write_bytes(struct.pack("<i", len(entries)) + b"".join(parts))
    return file


@needs_llama_cpp
def test_missing_layers_and_unreached_experts_are_absent_in_both_formats(tmp_path):
    model, file, importance = written(tmp_path, leaves_out=["experts.2.", "0.self_attn.o_proj"])
    old = tmp_path / "old.dat"
    _, _, floats = with_own_template("mixtral", tmp_path / "again")
    run("llama-imatrix", "-m", floats, "--in-file", file, "--output-format", "dat", "-o", old)
    for found in (read_imatrix(file, model), read_imatrix(old, model)):
        assert found.keys() == importance.keys()
        assert all(torch.allclose(mean(found[name]), mean(importance[name])) for name in found)


def test_fused_tensors_a_separate_tied_head_and_mtp_layers_of_another_converter_are_understood(tmp_path):
    model = opened(save(family_model("mixtral", tie_word_embeddings=True), tmp_path / "source"))
    values = torch.rand(4, 128)
    entries = {
        "blk.0.attn_qkv.weight": values[0],
        "blk.1.ffn_gate_up_exps.weight": values.flatten(),
        "output.weight": values[1],
        "blk.2.nextn.eh_proj.weight": torch.rand(256),
        "blk.2.ffn_down.weight": torch.rand(256),
    }
    found = read_imatrix(legacy(tmp_path / "file", entries), model)
    rows = {f"model.layers.0.self_attn.{side}_proj": 0 for side in "qkv"} | {"model.embed_tokens": 1}
    rows |= {f"model.layers.1.mlp.experts.{row}.{side}_proj": row for row in range(4) for side in ("gate", "up")}
    assert found.keys() == rows.keys()
    assert all(torch.allclose(mean(found[name]), values[row] / 2) for name, row in rows.items())


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("mixtral", {"intermediate_size": 64}, "ffn_down_exps.weight has 256 inputs, and this model has 256 for each"),
        ("mixtral", {"num_hidden_layers": 3}, "it has 3 blocks, and this model has 2"),
        ("mixtral", {"num_hidden_layers": 1}, "it has 1 blocks, and this model has 2"),
        ("mixtral", {"num_local_experts": 2}, "has 2 experts, and this model has 4"),
        ("llama", {}, "its block 0 has a dense MLP"),
    ],
)
def test_an_imatrix_of_another_model_is_refused(family, changes, cause, tmp_path):
    model = opened(save(family_model("mixtral"), tmp_path / "own"))
    with pytest.raises(InputError, match=f"is of another model: .*{cause}"):
        read_imatrix(written(tmp_path, family, **changes)[1], model)


def test_a_bad_file_is_refused_by_cause(tmp_path):
    model, good, _ = written(tmp_path)
    name = "blk.1.attn_q.weight"
    old = legacy(tmp_path / "old", {name: torch.rand(128)}).read_bytes()
    causes = [
        (b"", "truncated"),
        (old[:-9], "truncated"),
        (good.read_bytes()[:-999], "damaged"),
        (good.read_bytes()[:99], "damaged"),
        (good.read_bytes().replace(b"attn_q.weight.counts", b"attn_q.weight.others"), "lacks its fp32 sums or counts"),
        (TEXT.encode(), "not an imatrix"),
        (bytes(64), "is empty"),
        (with_own_template("llama", tmp_path / "other")[2].read_bytes(), "a GGUF file, but not an imatrix"),
        (legacy(tmp_path / "file", {name: [1.0, float("nan")] * 64}).read_bytes(), "non-finite"),
        (legacy(tmp_path / "file", {name: [1.0, -1.0] * 64}).read_bytes(), "negative"),
        (legacy(tmp_path / "file", {name: [0.0] * 128}).read_bytes(), "no tokens"),
        (legacy(tmp_path / "file", {"v.blk.0.ffn.weight": [1.0]}).read_bytes(), "which this model lacks"),
    ]
    for content, cause in causes:
        (tmp_path / "bad").write_bytes(content)
        with pytest.raises(InputError, match=cause):
            read_imatrix(tmp_path / "bad", model)
    with pytest.raises(InputError, match="There is no file"):
        read_imatrix(tmp_path / "absent", model)


def test_a_model_with_no_gguf_names_is_refused_early(tmp_path):
    save_file({"layer.weight": torch.rand(64, 64)}, bare := tmp_path / "bare.safetensors")
    for source, cause in {save(build("gpt2"), tmp_path / "gpt2"): "GPT2.*--template", bare: "bare weights"}.items():
        with pytest.raises(InputError, match=cause):
            imatrix_writer(opened(source))


def test_statistics_that_are_not_finite_leave_an_earlier_file_as_it_is(tmp_path):
    model, file, importance = written(tmp_path)
    before = file.read_bytes()
    importance["model.layers.0.self_attn.o_proj"].sums[0] = float("inf")
    with pytest.raises(InputError, match=r"attn_output\.weight are not finite"):
        imatrix_writer(model)(file, importance, CHUNKS, CHUNK)
    assert file.read_bytes() == before


@needs_llama_cpp
def test_measure_writes_the_float_model_s_own_sums_and_quantize_takes_them(tmp_path, monkeypatch):
    monkeypatch.setattr("qtool.planning.plan.calibration_dtype", lambda device: torch.float32)
    model, source, floats = with_own_template("qwen3_moe", tmp_path)
    ids = torch.tensor(tokenizer()(TEXT).input_ids[: CHUNK * CHUNKS]).view(CHUNKS, CHUNK)
    monkeypatch.setattr("qtool.jobs.measure.with_own_text", partial(calibrating_on, ids))
    matrix = tmp_path / "imatrix.gguf"
    qtool.measure(source, tmp_path / "stats", imatrix_out=matrix, device="cpu", samples=CHUNKS, seq_len=CHUNK)
    found, expected = read_imatrix(matrix, opened(source)), hooked(model)
    assert {name for name in expected if name.endswith("_proj")} <= set(found)
    for name in found.keys() & expected.keys():
        torch.testing.assert_close(found[name], expected[name], rtol=0.01, atol=0)  # it is stored in bf16
    run("llama-quantize", "--imatrix", matrix, floats, tmp_path / "theirs.gguf", "IQ2_XXS")

    lacking = "model.layers.1.self_attn.o_proj"
    del found[lacking]
    imatrix_writer(opened(source))(matrix, found, CHUNKS, CHUNK)
    report = qtool.quantize(source, output=tmp_path / "out", imatrix=matrix, gguf_type="IQ3_S", no_eval=True)
    notes = {entry.name: entry.note for entry in report.stored_tensors}
    assert "imatrix" in notes["model.layers.0.self_attn.o_proj.weight"]
    assert "without data" in notes[f"{lacking}.weight"]
    assert any("statistics lack" in note and lacking in note for note in report.notes)


def calibrating_on(ids, plan):
    return replace(plan, data=replace(plan.data, calibration=plan.data.calibration.with_ids(ids)))
