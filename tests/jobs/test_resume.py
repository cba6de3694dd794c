"""QTOOL_ALL_FAULTS=1 runs 50 kills and a failure at every write, in place of a few of each."""

import json
import os
import random
import shutil
import signal
import time
from types import SimpleNamespace

import psutil
import pytest
from faults import Run
from small_models import snapshot, weight_bytes

import qtool
from qtool.storage.shards import ShardWriter

EVERY_FAULT = os.environ.get("QTOOL_ALL_FAULTS") == "1"
FLAGS = ["--device", "cpu", "--samples", 4, "--seq-len", 32, "--no-eval", "--shard-size", "400KB"]


@pytest.fixture(scope="module")
def unbroken(source_of, tmp_path_factory):
    source, place = source_of(num_hidden_layers=4), tmp_path_factory.mktemp("unbroken")

    def start(place, *more, **fault):
        return Run(["quantize", source, "-o", place / "out", *FLAGS, *more], place, **fault)

    start(place).finish()  # compiles the kernels
    shutil.rmtree(place / "out")
    began = time.monotonic()
    run = start(place).finish()
    assert run.code == 0, run.said
    return SimpleNamespace(
        start=start, seconds=time.monotonic() - began, changes=run.changes, out=place / "out", source=source
    )


def assert_recovers(unbroken, place, *more):
    if (place / "out").exists():  # the fault came after the last rename
        assert weight_bytes(place / "out") == weight_bytes(unbroken.out)
    for hidden in place.glob(".*/new"):
        assert not qtool.verify(hidden, quick=True).ok or weight_bytes(hidden) == weight_bytes(unbroken.out)
    again = unbroken.start(place, *more).finish()
    assert again.code == 0, again.said
    assert weight_bytes(place / "out") == weight_bytes(unbroken.out)
    notes = [json.loads((out / "qtool-report.json").read_text())["tensors"] for out in (place / "out", unbroken.out)]
    assert notes[0] == notes[1]
    assert [path.name for path in place.iterdir()] == ["out"]
    return again


@pytest.mark.parametrize("seed", range(50 if EVERY_FAULT else 2))
@pytest.mark.slow
def test_a_kill_at_any_moment_ends_in_the_same_bytes(seed, unbroken, tmp_path):
    delay = random.Random(seed).uniform(0.05, 1) * unbroken.seconds
    while True:
        run = unbroken.start(tmp_path)
        run.process.join(delay)
        run.process.kill()
        if run.finish().code == -signal.SIGKILL:
            break
        shutil.rmtree(tmp_path / "out")
        delay *= 0.9
    assert_recovers(unbroken, tmp_path)


@pytest.mark.slow
def test_a_full_disk_at_any_write_ends_in_the_same_bytes(unbroken, tmp_path):
    writes = range(1, unbroken.changes + 1)
    for at in writes if EVERY_FAULT else random.Random(0).sample(writes, 3):
        (place := tmp_path / str(at)).mkdir()
        run = unbroken.start(place, fault="full disk", at=at).finish()
        assert (run.code, "No space left" in run.said) == ((0, False) if (place / "out").exists() else (3, True)), at
        assert_recovers(unbroken, place)


@pytest.mark.parametrize(
    ("fault", "code"), [(signal.SIGKILL, -9), (signal.SIGTERM, 130), (signal.SIGINT, 130), ("short writes", 3)]
)
@pytest.mark.mostly_slow
def test_a_run_goes_on_from_its_last_finished_block(fault, code, unbroken, tmp_path):
    broken = unbroken.start(tmp_path, fault=fault, at="record-3/float/position").finish()
    assert (broken.code, "Traceback" in broken.said, (tmp_path / "out").exists()) == (code, False, False)
    assert "after 2 of 4 blocks" in assert_recovers(unbroken, tmp_path).said


@pytest.mark.slow
def test_overwriting_keeps_the_old_result_through_a_kill_between_the_renames(unbroken, result, tmp_path):
    (place := tmp_path / "place").mkdir()
    before = weight_bytes(result.rename(place / "out"))
    (place / "out/notes.txt").write_text("mine")
    assert unbroken.start(place, "--overwrite", fault=signal.SIGKILL, at="new>out").finish().code == -9
    assert not (place / "out").exists()
    assert unbroken.start(place).finish().code == 2
    assert weight_bytes(place / "out") == before
    assert unbroken.start(place, "--overwrite").finish().code == 0
    assert weight_bytes(place / "out") == weight_bytes(unbroken.out)
    assert (place / "out/notes.txt").read_text() == "mine"


@pytest.mark.slow
def test_a_second_run_is_refused_while_the_first_lives(unbroken, tmp_path):
    first = unbroken.start(tmp_path, fault=signal.SIGSTOP, at="progress.draft")
    try:
        while psutil.Process(first.process.pid).status() != psutil.STATUS_STOPPED:
            time.sleep(0.05)
        before = snapshot(tmp_path)
        second = unbroken.start(tmp_path, "--overwrite").finish()
        assert (second.code, "Another run" in second.said, snapshot(tmp_path)) == (2, True, before)
    finally:
        first.process.kill()
    first.finish()
    assert_recovers(unbroken, tmp_path)


@pytest.fixture
def interrupted(source, tmp_path, monkeypatch):
    """`stop` ends a run in its second block, `job` runs to the end, and `written` names the tensors that it wrote."""
    text, write, written = tmp_path / "text.txt", ShardWriter.write, []
    text.write_text("Some words to calibrate on, and then some more. " * 40)
    flags = {"device": "cpu", "calib": text, "samples": 4, "seq_len": 32, "no_eval": True}

    def job(output="out", **changes):
        written.clear()
        return qtool.quantize(source, output=tmp_path / output, **flags | changes)

    def stop(**changes):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(ShardWriter, "write", stopping)
            job(**changes)

    def stopping(self, name, tensor):
        if "layers.1.mlp" in name and ".weight" in name:  # a file of statistics has such layers too
            raise KeyboardInterrupt
        write(self, name, tensor)

    monkeypatch.setattr(ShardWriter, "write", lambda self, name, t: (written.append(name), write(self, name, t)))
    return SimpleNamespace(stop=stop, job=job, written=written, text=text, work=tmp_path / ".out.qtool-partial")


@pytest.mark.parametrize(
    "flags", [{"method": "int4"}, {"method": "gptq", "bits": 3.5}, {"rounding": "nearest"}], ids=str
)
@pytest.mark.mostly_slow
def test_finished_blocks_are_not_done_again(flags, interrupted, tmp_path):
    interrupted.stop(**flags)
    assert any("after 1 of 2 blocks" in note for note in interrupted.job(**flags).notes)
    assert not any("layers.0" in name for name in interrupted.written)
    interrupted.job("unbroken", **flags)
    assert weight_bytes(tmp_path / "out") == weight_bytes(tmp_path / "unbroken")


def overwrite_keeping_the_date(path, start):
    before, content = path.stat(), path.read_bytes()
    path.write_bytes(content[:start] + bytes(len(content) - start))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("change", ["recipe", "text", "source", "weights", "activations", "record"])
@pytest.mark.mostly_slow
def test_other_inputs_or_damaged_work_start_afresh(change, interrupted, source, tmp_path):
    interrupted.stop()
    flags = {"group_size": 64} if change == "recipe" else {}
    {
        "recipe": lambda: None,
        "text": lambda: interrupted.text.write_text("Quite another text, with other words. " * 40),
        "source": lambda: overwrite_keeping_the_date(source / "model.safetensors", 1_400_000),
        "weights": lambda: overwrite_keeping_the_date(interrupted.work / "new/model.safetensors", 20_000),
        "activations": lambda: (interrupted.work / "record-1/quantized-0/after-1-0").unlink(),
        "record": lambda: (interrupted.work / "progress.json").write_text("{"),
    }[change]()
    assert any("Started afresh" in note for note in interrupted.job(**flags).notes)
    interrupted.job("unbroken", **flags)
    assert weight_bytes(tmp_path / "out") == weight_bytes(tmp_path / "unbroken")
