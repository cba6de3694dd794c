"""`--method fast`, `qtool measure`, `--stats`, `--imatrix`, and the cache of statistics."""

import json
import shutil

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from small_models import ARCHITECTURES, DENSE, QUICK, weight_bytes

import qtool
from qtool.jobs.quantize import measuring
from qtool.model.block import Block

DATA = {"device": "cpu", "seq_len": 64, "samples": 16}


@pytest.fixture(scope="module")
def stats(source_of, tmp_path_factory):
    path = tmp_path_factory.mktemp("statistics") / "model.stats"
    qtool.measure(source_of(), path, **DATA)
    return path


@pytest.fixture
def requests(monkeypatch):
    """What each pass over the float model was asked for: Hessians, and sensitivities."""
    seen, measure = [], measuring.measure

    def watched(skeleton, weights, request, *others):
        seen.append((bool(request.batches), bool(request.sensitive_layers)))
        return measure(skeleton, weights, request, *others)

    monkeypatch.setattr(measuring, "measure", watched)
    return seen


@pytest.mark.parametrize("model_type", ARCHITECTURES)
@pytest.mark.mostly_slow
def test_fast_gains_and_folds_no_scales(model_type, source_of, tmp_path):
    source = source_of(model_type)
    nearest = qtool.quantize(source, "int4", tmp_path / "int4", **QUICK)
    fast = qtool.quantize(source, "fast", tmp_path / "fast", **QUICK)
    assert fast.evaluation.kl < nearest.evaluation.kl
    assert all("Hessian of rank" in entry.note for entry in fast.stored_tensors if entry.quantized)
    before, after = (load_file(folder / "model.safetensors") for folder in (tmp_path / "int4", tmp_path / "fast"))
    assert all(torch.equal(tensor, after[name]) for name, tensor in before.items() if "norm" in name)
    assert qtool.verify(tmp_path / "fast", quick=True).ok


@pytest.mark.parametrize(
    "flags",
    [{}, {"gguf_type": "Q4_0,Q8_0,F16"}, {"format": "mlx"}, {"bits": 3.6}, {"format": "gguf", "max_size": "400kB"}],
    ids=str,
)
def test_a_file_gives_the_bytes_of_a_direct_run_and_runs_no_block(flags, stats, source, tmp_path, monkeypatch):
    qtool.quantize(source, "fast", tmp_path / "direct", no_eval=True, **DATA, **flags)
    monkeypatch.setattr(Block, "run_once", lambda *given: pytest.fail("the float model ran"))
    report = qtool.quantize(source, output=tmp_path / "out", stats=stats, no_eval=True, device="cpu", **flags)
    assert report.method == "fast"
    assert weight_bytes(tmp_path / "out") == weight_bytes(tmp_path / "direct")
    assert not any(str(stats.parent).encode() in file.read_bytes() for file in (tmp_path / "out").iterdir())


def test_experts_are_rounded_from_a_file(source_of, tmp_path):
    source = source_of("mixtral", **DENSE)
    qtool.measure(source, tmp_path / "moe.stats", **DATA)
    report = qtool.quantize(source, output=tmp_path / "out", stats=tmp_path / "moe.stats", **QUICK)
    assert report.evaluation.kl < qtool.quantize(source, "int4", tmp_path / "int4", **QUICK).evaluation.kl
    assert 0 < report.run.least_expert_tokens < 16 * 64


def test_another_method_s_budget_takes_the_sensitivities(stats, source, tmp_path, requests):
    report = qtool.quantize(source, "int4", tmp_path / "out", stats=stats, bits=3.6, no_eval=True)
    assert (requests, report.bits_per_weight <= 3.6) == ([], True)


def test_the_file_holds_no_path_and_no_text(source, tmp_path, command):
    (tmp_path / "secret.txt").write_text("The password is swordfish. " * 400)
    done = command("measure", source, "-o", "a/b.stats", "--calib", "secret.txt", "--seq-len=32", "--samples=4", "--json")
    content = (tmp_path / "a/b.stats").read_bytes()
    assert (done.code, done.json["output_bytes"]) == (0, len(content))
    assert not any(word.encode() in content for word in ("swordfish", "secret", tmp_path.name, "source"))
    assert [path.name for path in (tmp_path / "a").iterdir()] == ["b.stats"]
    again = command("measure", source, "-o", "a/b.stats")
    assert (again.code, "--overwrite" in again.err, (tmp_path / "a/b.stats").read_bytes()) == (2, True, content)


def with_description(path, **changes):
    with safe_open(path, "pt") as file:
        described = json.loads(file.metadata()["qtool.statistics"])
    save_file(load_file(path), path, {"qtool.statistics": json.dumps(described | changes)})


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.unlink(), "no statistics file at"),
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "cut short"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1] + b"\x55"), "do not match its checksum"),
        (lambda path: path.write_bytes(b"GGUF" + bytes(100)), "--imatrix"),
        (lambda path: save_file({"a": torch.ones(1)}, path), "no statistics file"),
        (lambda path: with_description(path, version=2), "Upgrade qtool"),
        (lambda path: with_description(path, windows="many"), "description cannot be read"),
        (lambda path: with_description(path, windows=1), "do not match its checksum"),
    ],
)
def test_a_bad_file_is_refused_by_cause(spoil, cause, stats, source, tmp_path):
    spoil(path := shutil.copy(stats, tmp_path / "bad.stats"))
    with pytest.raises(qtool.InputError, match=cause):
        qtool.quantize(source, output=tmp_path / "out", stats=path, no_eval=True)
    assert not (tmp_path / "out").exists()


def test_a_file_of_other_weights_is_refused(stats, source, source_of, tmp_path):
    with pytest.raises(qtool.InputError, match=r"other weights.*down_proj"):
        qtool.quantize(source_of(intermediate_size=640), output=tmp_path / "out", stats=stats, device="meta")
    tensors = load_file(source / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"][77, 5] += 1e-3
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    with pytest.raises(qtool.InputError, match=r"other weights.*values differ"):
        qtool.quantize(source, output=tmp_path / "out", stats=stats, no_eval=True)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [({"method": "awq"}, "--method fast"), ({"samples": 4}, "Drop --calib"), ({"imatrix": "a.gguf"}, "not both")],
)
def test_flags_that_a_file_would_leave_idle_are_refused(flags, cause, stats, source, tmp_path):
    with pytest.raises(qtool.InputError, match=cause):
        qtool.quantize(source, output=tmp_path / "out", stats=stats, **flags)


def test_nothing_is_measured_twice(measurement_cache, requests, source, tmp_path, monkeypatch):
    def run(name, **flags):
        qtool.quantize(source, "fast", tmp_path / name, no_eval=True, **DATA | flags)
        return weight_bytes(tmp_path / name)

    run("first")
    run("another format", gguf_type="Q4_0")
    cached = run("a budget", bits=3.6)
    run("another budget", bits=5)
    assert requests == [(True, False), (False, True)]
    run("other data", samples=8)
    tensors = load_file(source / "model.safetensors")
    monkeypatch.setenv("QTOOL_CACHE_SIZE", "0")
    assert run("uncached", bits=3.6) == cached
    monkeypatch.setenv("QTOOL_CACHE_SIZE", "1GB")
    save_file({name: 2 * tensor for name, tensor in tensors.items()}, source / "model.safetensors", {"format": "pt"})
    run("other weights")
    assert requests[2:] == [(True, False), (True, True), (True, False)]


def test_an_interrupted_run_resumes_to_the_same_bytes(stats, source, tmp_path, monkeypatch):
    job = {"stats": stats, "gguf_type": "Q4_0", "no_eval": True}
    qtool.quantize(source, output=tmp_path / "whole", **job)
    with monkeypatch.context() as patch:
        patch.setattr("qtool.jobs.quantize.block_loop.BlockLoop._round_heads", lambda *given: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            qtool.quantize(source, output=tmp_path / "out", **job)
    assert "Resumed" in "".join(qtool.quantize(source, output=tmp_path / "out", **job).notes)
    assert weight_bytes(tmp_path / "out") == weight_bytes(tmp_path / "whole")


@pytest.mark.parametrize("method", ["nf4", "fp8", "fp8-static", "nvfp4"])
def test_other_methods_take_the_rounding(method, source, tmp_path):
    report = qtool.quantize(source, method, tmp_path / "out", rounding="low-rank", samples=8, **QUICK)
    assert all("Hessian of rank" in entry.note for entry in report.stored_tensors if entry.quantized)
    assert qtool.verify(tmp_path / "out", quick=True).ok
