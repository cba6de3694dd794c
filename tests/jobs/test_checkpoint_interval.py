"""Checkpoints by elapsed time. A clock that the test advances stands in for the real one."""

from types import SimpleNamespace

import pytest
from small_models import weight_bytes

import qtool
from qtool.jobs.quantize.writing import DiskSink

JOB = {"method": "gptq", "device": "cpu", "seq_len": 32, "samples": 4, "no_eval": True}


def test_a_run_saves_once_a_minute_and_resumes_from_there_to_the_same_bytes(source_of, tmp_path, monkeypatch):
    source = source_of(num_hidden_layers=6)
    qtool.quantize(source, output=tmp_path / "unbroken", **JOB)
    monkeypatch.delenv("QTOOL_CHECKPOINT_SECONDS")
    write_block = DiskSink.write_block
    written = []

    def in_25_seconds(self, model, result):
        write_block(self, model, result)
        written.append(result.block.name)
        if len(written) == 6:
            raise KeyboardInterrupt

    monkeypatch.setattr("qtool.jobs.quantize.journal.time", SimpleNamespace(monotonic=lambda: 25 * len(written)))
    monkeypatch.setattr(DiskSink, "write_block", in_25_seconds)
    with pytest.raises(KeyboardInterrupt):
        qtool.quantize(source, output=tmp_path / "out", **JOB)
    assert "after 3 of 6 blocks" in "".join(qtool.quantize(source, output=tmp_path / "out", **JOB).notes)
    assert weight_bytes(tmp_path / "out") == weight_bytes(tmp_path / "unbroken")


def test_a_bad_interval_is_refused(source_of, tmp_path, monkeypatch):
    monkeypatch.setenv("QTOOL_CHECKPOINT_SECONDS", "soon")
    with pytest.raises(qtool.InputError, match=r"QTOOL_CHECKPOINT_SECONDS is 'soon'\. Give whole seconds"):
        qtool.quantize(source_of(), output=tmp_path / "out", **JOB)
