"""qtool deletes only what it wrote."""

import os
import random

import pytest
from folders import edit_json, failures
from small_models import snapshot

import qtool
from qtool.batch.jobs_file import Job
from qtool.batch.worker import work

NAMES = [
    "mmproj-F16.gguf", "imatrix.gguf", "my-lora.safetensors", "pytorch_model.bin", "adapter_config.json", "Modelfile",
    "vocab.txt", ".gitattributes", ".git/objects/ab/cd", "notes/deep/a b.txt", "backup/model.safetensors", "r\u00e9.md",
]  # fmt: skip
SHORT = ["--seq-len", 32, "--eval-samples", 2]


def add_files(folder, names, draw):
    """Returns what shows that each is as it was."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(draw.randbytes(40))
    (folder / "empty").mkdir()
    (folder / "link").symlink_to("nowhere")
    os.mkfifo(folder / "pipe")

    def state():
        dated = {name: ((folder / name).read_bytes(), (folder / name).stat().st_mtime_ns) for name in names}
        return dated, (folder / "empty").is_dir(), (folder / "link").readlink(), (folder / "pipe").is_fifo()

    return state


@pytest.mark.parametrize("layout", ["compressed-tensors", "gguf"])
def test_added_files_of_any_name_outlive_every_command(layout, source_of, command, tmp_path):
    draw, out = random.Random(layout), tmp_path / "out"
    job = [source_of(), "--format", layout, "--no-eval"]
    assert command("quantize", *job, "--method", "int4").code == 0
    suffixes = (".gguf", ".safetensors", ".bin", ".json", ".txt", "")
    state = add_files(out, [*NAMES, *(f"{draw.random()}{suffix}" for suffix in suffixes)], draw)
    before = state()

    def in_a_batch(**flags):
        return work(Job(source=str(source_of()), output=out, format=layout, no_eval=True, **flags), 1).status

    steps = [
        (lambda: in_a_batch(method="int4"), "skipped"),
        (lambda: command("quantize", *job, "--method", "int4").code, 0),
        (lambda: command("quantize", *job[:-1], "--method", "int4", *SHORT).code, 0),
        (lambda: command("quantize", *job, "--method", "int8").code, 2),
        (lambda: command("quantize", *job, "--method", "int8", "--overwrite").code, 0),
        (lambda: in_a_batch(method="int4", overwrite=True), "done"),
        (
            lambda: (
                command("quantize", source_of(), "--format", "mlx", "--method", "int4", "--no-eval", "--overwrite").code
            ),
            0,
        ),
        (lambda: command("plan", *job, "--overwrite").code, 0),
        (lambda: command("verify", out, *SHORT).code, 1),  # a loader would read some of them
        (lambda: command("compare", out, "--against", source_of(), *SHORT).code, 1),
    ]
    for number, (step, outcome) in enumerate(steps):
        assert (step(), state()) == (outcome, before), number


def test_a_gguf_folder_with_a_projector_beside_it_still_verifies(source_of, tmp_path):
    qtool.quantize(source_of(), "int4", tmp_path, format="gguf", no_eval=True)
    (tmp_path / "mmproj-F16.gguf").write_text("Mine.")
    assert failures(qtool.verify(tmp_path, quick=True)) == {}


@pytest.mark.parametrize("name", ["model.gguf", "model.gguf/inside.txt", "LICENSE", "licenses"])
@pytest.mark.parametrize("verb", ["plan", "quantize"])
def test_a_name_that_is_to_be_written_is_refused_first(name, verb, source, command, tmp_path):
    qtool.quantize(source, "int4", "out", no_eval=True)
    for file in (source / "LICENSE", source / "licenses/mit.txt", tmp_path / "out" / name):
        file.parent.mkdir(exist_ok=True)
        file.write_text(str(file))
    before = snapshot(tmp_path)
    done = command(verb, source, "--method", "int4", "--format", "gguf", "--no-eval", "--overwrite")
    assert (done.code, name in done.err, snapshot(tmp_path)) == (2, True, before)


def test_an_edit_to_one_of_qtool_s_own_files_is_kept(source_of, tmp_path):
    job = Job(source=str(source_of()), output=tmp_path / "out", method="int4", format="gguf", no_eval=True)
    work(job, 1)
    with (tmp_path / "out/model.gguf").open("r+b") as file:  # as a tool that sets metadata would
        file.seek(200)
        file.write(b"x")
    edited = (tmp_path / "out/model.gguf").read_bytes()
    assert work(job, 1).status == "done" and (tmp_path / "out/model.gguf.changed").read_bytes() == edited
    edit_json(tmp_path / "out/config.json", lambda config: config.update(mine=1))
    report = qtool.quantize(source_of(), "int8", tmp_path / "out", no_eval=True, overwrite=True)
    assert '"mine"' in (tmp_path / "out/config.json.changed").read_text() and "config.json.changed" in report.notes[-1]
    assert failures(qtool.verify(tmp_path / "out", quick=True)) == {}


def test_a_renamed_gguf_keeps_its_name(source_of, tmp_path):
    qtool.quantize(source_of(), "int4", tmp_path, format="gguf", no_eval=True)
    (tmp_path / "model.gguf").rename(tmp_path / "mine.gguf")
    qtool.quantize(source_of(), "int4", tmp_path, format="gguf", seq_len=32, eval_samples=2)
    assert [path.name for path in tmp_path.glob("*.gguf")] == ["mine.gguf"] and qtool.verify(tmp_path, quick=True).ok
