import errno
import json
import os
import subprocess
import sys

import pytest
import torch
from small_models import build, save, snapshot

from qtool.outputs.compressed_tensors.layout import CompressedTensors
from qtool.storage.shards import ShardWriter

SHORT = ["--device", "cpu", "--seq-len", 32, "--eval-samples", 2]


def test_help_imports_no_torch():
    program = "import sys; from qtool import cli; cli.run(['--help']); cli.run(['quantize', '--help']); "
    program += "cli.run(['recipes']); assert 'torch' not in sys.modules"
    assert "--group-size" in subprocess.check_output([sys.executable, "-c", program], text=True)


def test_the_main_job_in_real_processes(source_of, tmp_path):
    def run(*arguments):
        command = [sys.executable, "-m", "qtool", *map(str, arguments)]
        return subprocess.run(command, cwd=tmp_path, text=True, capture_output=True, check=True)

    made = run("quantize", source_of(), "--method", "awq", "--samples", 4, *SHORT)
    assert all(part in made.stdout for part in ("KL", "MB", "embed_tokens", "from_pretrained('out')"))
    checked = run("verify", "out/")
    assert "passes every check" in checked.stdout
    assert "\x1b" not in made.stderr + checked.stderr
    assert all(line.endswith(" s left") for line in (made.stderr + checked.stderr).splitlines())


def test_json_is_the_report_and_plan_is_its_first_part(command, source_of, tmp_path):
    planned = command("plan", source_of(), "--method", "int4", "--json")
    on_meta = command("quantize", source_of(), "--method", "int4", "--device", "meta", "--json").json
    assert planned.json == on_meta | {"expected_seconds": planned.json["expected_seconds"]}  # which is from a timing
    assert (planned.code, planned.json["evaluation"], list(tmp_path.iterdir())) == (0, None, [])
    made = command("quantize", source_of(), "--method", "int4", "--json", *SHORT)
    stored = json.loads((tmp_path / "out/qtool-report.json").read_text())
    assert stored.keys() == made.json.keys()
    assert all(stored[key] == made.json[key] for key in ("evaluation", "tensors", "run", "files", "seal", "recipe"))
    assert [made.json[key] for key in ("ok", "schema", "method", "format")] == [True, 1, "int4", "compressed-tensors"]
    assert all(
        made.json[key] == planned.json[key] for key in ("source_bytes", "output_bytes", "bits_per_weight", "tensors")
    )
    assert {"kl", "top1", "ppl", "float_ppl"} <= set(made.json["evaluation"])
    assert len(made.json["evaluation"]["layers"]) == 14


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["quantize", "./absent"], 2, "no folder or file ./absent"),
        (["quantize", "source", "--recipe", "bad.yaml"], 2, "Did you mean 'scheme'"),
        (["quantize", "source", "--recipe", "absent.yaml"], 2, "absent.yaml"),
        (["quantize", "source", "--recipe", "bad.yaml", "--method", "int4"], 2, "not both"),
        (["quantize", "source", "--method", "awk"], 2, "Did you mean 'awq'"),
        (["quantize", "source", "-o", "theirs"], 2, "did not write"),
        (["quantize", "source", "-o", "theirs", "--overwrite"], 2, "did not write"),
        (["quantize", "source", "-o", "source", "--overwrite"], 2, "holds, the input"),
        (["quantize", "source", "-o", "bad.yaml"], 2, "is a file"),
        (["quantize", "source", "--device", "tpu"], 2, "Unknown device 'tpu'"),
        (["quantize", "source", "--device", "cuda:63"], 3, "not available"),
        (["quantize", "source", "--calib", "absent.txt"], 2, "absent.txt"),
        (["quantize", "source", "--samples", "0"], 2, "samples"),
        (["quantize", "source", "--samples", "many"], 2, "--samples"),
        (["quantize", "source", "--no-eval", "--max-kl", "1"], 2, "--no-eval"),
        (["quantize", "source", "--fast"], 2, "--fast"),
        (["verify", "absent"], 2, "no folder absent"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_bad_input_gives_one_message_and_changes_nothing(arguments, code, message, command, source, tmp_path):
    (tmp_path / "bad.yaml").write_text("schema: {type: int4}")
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/thesis.txt").write_text("Three years of work.")
    before = snapshot(tmp_path)
    plain, as_json = command(*arguments), command(*arguments, "--json")
    assert (plain.code, plain.out, len(plain.err.splitlines())) == (code, "", 1)
    assert message in plain.err
    assert (as_json.code, as_json.json) == (code, {"ok": False, "error": plain.err.removeprefix("Error: ").strip()})
    assert snapshot(tmp_path) == before


def test_markup_and_escapes_in_names_stay_text(command):
    assert "./[bold]x[/]\\x1b[2J" in command("quantize", "./[bold]x[/]\x1b[2J").err


def test_a_failed_gate_keeps_the_folder_and_fails_verify(command, source_of):
    job = ["quantize", source_of(), "--method", "int4", "--max-kl", 1e-9, *SHORT]
    assert "fails the quality gate" in command(*job).out
    again = command(*job, "--json")
    assert (again.code, again.json["ok"]) == (1, False)
    assert command("verify", "out", "--quick").code == 1


@pytest.mark.parametrize(("factor", "failure"), [(-30, "grade is broken"), (torch.nan, "NaN")])
def test_the_default_gate_fails_a_model_that_was_written_wrong(factor, failure, command, tmp_path, monkeypatch):
    model = build()
    model.model.norm.weight.data.mul_(8)  # confident, as a trained model is
    pack = CompressedTensors.pack

    def faulty_pack(self, quantized):
        parts = pack(self, quantized)
        return parts | {"weight_scale": parts["weight_scale"] * factor}

    monkeypatch.setattr(CompressedTensors, "pack", faulty_pack)
    made = command("quantize", save(model, tmp_path / "source"), "--method", "int4", "--json", *SHORT)
    assert (made.code, made.json["ok"]) == (1, False)
    assert failure in made.json["failure"]


def test_the_same_command_does_nothing_and_another_needs_overwrite(command, source, tmp_path):
    job, weights = ["quantize", source, "--no-eval", "--method"], tmp_path / "out/model.safetensors"
    command(*job, "int4")
    written = weights.stat().st_mtime_ns
    assert (command(*job, "int4").code, weights.stat().st_mtime_ns) == (0, written)
    assert "--overwrite" in command(*job, "int8").err
    assert command(*job, "int8", "--overwrite", "--json").json["method"] == "int8"
    weights.write_bytes(weights.read_bytes()[:-1])
    assert "damaged" in command(*job, "int8").err
    os.utime(source / "model.safetensors")
    assert "another source" in command(*job, "int8").err


@pytest.mark.parametrize(("fault", "code"), [(OSError(errno.ENOSPC, "No space left"), 3), (KeyboardInterrupt(), 130)])
def test_a_broken_run_leaves_the_old_folder_whole(fault, code, command, source_of, result, tmp_path, monkeypatch):
    before, write = snapshot(result), ShardWriter.write

    def failing(self, name, tensor):
        if "layers.1" in name:
            raise fault
        write(self, name, tensor)

    monkeypatch.setattr(ShardWriter, "write", failing)
    broken = command("quantize", source_of(), "--method", "int8", "-o", result, "--overwrite", "--no-eval", "--json")
    assert (broken.code, broken.json["ok"]) == (code, False)
    assert snapshot(result) == before
