"""Reading and writing that go on beside the computing."""

import errno
import threading

import psutil
import pytest
import torch
from safetensors.torch import save_file

import qtool
from qtool.errors import MachineError
from qtool.jobs import journal
from qtool.storage import read_ahead
from qtool.storage.checkpoint import Checkpoint
from qtool.storage.shards import ShardWriter

JOB = {"device": "cpu", "samples": 2, "seq_len": 32, "no_eval": True}


@pytest.mark.parametrize("method", ["int4", "gptq"])
def test_a_block_is_rounded_while_the_one_before_goes_to_the_disk(method, source_of, tmp_path, monkeypatch):
    next_block_written, waits = threading.Event(), []
    write, flush_tree = ShardWriter.write, journal.flush_tree

    def watched(self, name, tensor):
        write(self, name, tensor)
        if "layers.1." in name:
            next_block_written.set()

    def slow_disk(folder):
        waits.append(next_block_written.wait(20))
        flush_tree(folder)

    monkeypatch.setattr(ShardWriter, "write", watched)
    monkeypatch.setattr(journal, "flush_tree", slow_disk)
    qtool.quantize(source_of(), method, tmp_path / "out", **JOB)
    assert waits[0]


@pytest.mark.parametrize("failing", ["record-1", "record-3"])
def test_a_fault_in_any_record_stops_the_run(failing, source_of, tmp_path, monkeypatch):
    def broken_disk(folder):
        if folder.name == failing:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(journal, "flush_tree", broken_disk)
    with pytest.raises(MachineError, match="No space left"):
        qtool.quantize(source_of(), "int4", tmp_path / "out", **JOB)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("method", ["int4", "gptq"])
def test_each_block_after_the_first_is_read_ahead(method, source_of, tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(read_ahead.Reader, "expect", lambda self, names: asked.append(set(names)))
    source = source_of(num_hidden_layers=4)
    qtool.quantize(source, method, tmp_path / "out", **JOB)
    names = Checkpoint.open(source).specs
    assert asked[:3] == [{name for name in names if f"layers.{block}." in name} for block in (1, 2, 3)]


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux counts the bytes that a process reads")
def test_reading_ahead_reads_the_tensors_that_were_named(tmp_path):
    sizes = {"before": 2**20, "wanted": 5 * 2**20, "after": 2**21}
    save_file({name: torch.zeros(size) for name, size in sizes.items()}, tmp_path / "model.safetensors")
    with read_ahead.reading_ahead(Checkpoint.open(tmp_path)) as reader:
        before = psutil.Process().io_counters().read_chars
        reader.expect(["wanted"]).result()
        assert psutil.Process().io_counters().read_chars - before == pytest.approx(4 * sizes["wanted"], rel=0.05)
