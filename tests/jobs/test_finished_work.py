"""Only what decides the weights makes a run start again."""

import pytest
from folders import failures
from small_models import QUICK, snapshot, weight_bytes

import qtool
from qtool.jobs.quantize import evaluate
from qtool.storage.shards import ShardWriter


@pytest.fixture
def job(source, tmp_path, monkeypatch):
    """`job.written` names the tensors that the last run wrote, and `job.before_writing` sees each."""
    write = ShardWriter.write

    def run(**flags):
        run.written = []
        return qtool.quantize(source, output=tmp_path / "out", **{"method": "gptq", "samples": 4, **QUICK} | flags)

    def watched(self, name, tensor):
        run.before_writing(name)
        run.written.append(name)
        write(self, name, tensor)

    run.before_writing = lambda name: None
    monkeypatch.setattr(ShardWriter, "write", watched)
    return run


def test_the_source_s_readme_and_log_may_change_during_the_run(job, source, tmp_path):
    for name in ("README.md", "train.log", "NOTICE"):
        (source / name).write_text("Before.")

    def meddle(name):
        (source / "README.md").write_text("After.")
        (source / "train.log").write_text(name)
        (source / "NOTICE").unlink(missing_ok=True)

    job.before_writing = meddle
    assert job().ok and (tmp_path / "out/SOURCE_README.md").read_text() == "After."


def test_weights_that_change_during_the_run_are_still_refused(job, source):
    job.before_writing = lambda name: (source / "model.safetensors").touch()
    with pytest.raises(qtool.InputError, match="changed during the run"):
        job()


@pytest.mark.parametrize("flags", [{"eval_samples": 2}, {"max_kl": 3}, {"no_eval": True}])
@pytest.mark.mostly_slow
def test_an_interrupted_run_resumes_under_other_evaluation_flags(flags, job):
    def stop(name):
        if "layers.1.mlp" in name:
            raise KeyboardInterrupt

    job.before_writing = stop
    with pytest.raises(KeyboardInterrupt):
        job()
    job.before_writing = lambda name: None
    assert "Resumed" in "".join(job(**flags).notes)
    assert not any("layers.0" in name for name in job.written)


def test_an_evaluation_that_fails_leaves_the_weights_for_the_next_run(job, monkeypatch):
    def refuse(*arguments):
        raise qtool.InputError("The float model's own outputs hold NaN.")

    with monkeypatch.context() as patch, pytest.raises(qtool.InputError):
        patch.setattr(evaluate, "_grade", refuse)
        job()
    assert job(eval_samples=3).ok and job.written == []


@pytest.mark.parametrize("flags", [{}, {"bits": 3.5}, {"format": "gguf"}, {"shard_size": "200kB"}], ids=str)
@pytest.mark.mostly_slow
def test_a_looser_limit_gives_the_same_weights_and_a_new_report(flags, job, tmp_path):
    failed, before = job(max_kl=1e-9, **flags), weight_bytes(tmp_path / "out")
    (tmp_path / "out/notes.txt").write_text("Mine.")
    assert not failed.ok and not job(no_eval=True, **flags).ok
    passed = job(max_kl=1, **flags)
    assert (passed.ok, passed.max_kl, job.written, weight_bytes(tmp_path / "out")) == (True, 1, [], before)
    assert (passed.tensors, passed.evaluation.kl) == (failed.tensors, failed.evaluation.kl)
    assert failures(qtool.verify(tmp_path / "out")) == {}
    assert (tmp_path / "out/notes.txt").read_text() == "Mine."
    untouched = snapshot(tmp_path / "out")
    assert "nothing was done" in job(max_kl=1, **flags).notes[-1] and snapshot(tmp_path / "out") == untouched


def test_a_folder_is_evaluated_later_and_follows_its_source_s_template(job, source, tmp_path):
    job(no_eval=True)
    graded = job().evaluation
    assert graded.grade and job.written == []
    (source / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert job(no_eval=True).evaluation == graded and job.written == []
    assert (tmp_path / "out/chat_template.jinja").read_text() == "{{ messages[0].content }}"
