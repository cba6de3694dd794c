"""A type that is added to a finished set is all that is made, and a new name rounds nothing."""

import json
from types import SimpleNamespace

import gguf
import pytest
from folders import failures
from laptop_models import family_model
from small_models import QUICK, save, snapshot, weight_bytes
from templates import with_own_template
from vision_models import save_with_its_processor, wrapped

import qtool
from qtool.evaluation.evaluator import Evaluator
from qtool.jobs.private_record import remove_private_record
from qtool.jobs.quantize import evaluate
from qtool.jobs.quantize.journal import Journal
from qtool.schema.report import Report, read_report, write_report
from qtool.storage.shards import ShardWriter
from qtool.storage.workspace import Workspace

slow = pytest.mark.slow


@pytest.fixture
def job(tmp_path, monkeypatch):
    """After `job.run`, `job.written` has the files that got any tensor, and `job.judged` the types evaluated."""
    job = SimpleNamespace(source=save(family_model("llama3"), tmp_path / "source"), out=tmp_path / "out")
    job.written = set()
    write = ShardWriter.write
    judge = Evaluator.judge

    def run(types=None, output="out", **flags):
        job.written = set()
        job.judged = []
        flags = (
            {"method": "gptq", "samples": 4, "name": "One", **QUICK} | ({"gguf_type": types} if types else {}) | flags
        )
        return qtool.quantize(job.source, output=tmp_path / output, **{k: v for k, v in flags.items() if v is not None})

    def watched_write(self, name, tensor):
        if (file := self._awaited[name].file).endswith((".gguf", ".safetensors")):  # statistics are written too
            job.written.add(file)
        write(self, name, tensor)

    def watched_judge(self, models, **options):
        job.judged += [model.layout.variant for model in models]
        return judge(self, models, **options)

    def is_as_if_fresh(types=None, **flags):
        run(types, "fresh", **flags)
        ours, fresh = (
            {path.name: path.read_bytes() for path in (tmp_path / folder).iterdir() if "report" not in path.name}
            | {"README.md": b""}
            for folder in ("out", "fresh")
        )
        ours["report"], fresh["report"] = (outcome(read_report(tmp_path / folder)) for folder in ("out", "fresh"))
        assert [name for name in ours | fresh if ours.get(name) != fresh.get(name)] == []
        return failures(qtool.verify(job.out, quick=True)) == {}

    monkeypatch.setattr(ShardWriter, "write", watched_write)
    monkeypatch.setattr(Evaluator, "judge", watched_judge)
    job.run = run
    job.is_as_if_fresh = is_as_if_fresh
    return job


def outcome(report):
    """All of a report that does not tell of the run itself."""
    of_the_run = {"run", "notes", "files", "seal", "private_record"}
    return [each.model_dump(exclude=of_the_run) for each in report.by_variant().values()]


def files_of(report, *types):
    return {file for variant in report.variants if variant.name in types for file in variant.files}


@pytest.mark.parametrize(
    ("before", "after", "flags"),
    [
        ("Q4_0", "Q8_0,Q4_0", {}),
        ("Q4_0,Q8_0", "Q4_0,Q5_1,Q8_0", {"shard_size": "150kB", "context": 64}),
        ("Q4_0,Q8_0", "Q8_0,Q4_0", {}),
        ("Q4_0", "BF16,Q4_0", {}),
        ("BF16", "BF16,Q4_0", {}),
        ("Q8_0", "Q4_0,Q8_0", {"method": "fast"}),
        ("Q4_0", "Q4_0,Q8_0", {"method": "int4", "samples": None}),
        ("Q4_0", "Q4_0,F16", {"method": "fast"}),
    ],
    ids=str,
)
@pytest.mark.mostly_slow
def test_only_an_added_type_is_made_and_evaluated(before, after, flags, job):
    job.run(before, **flags)
    inodes = {path.stat().st_ino for path in job.out.glob("*.gguf")}
    report = job.run(after, **flags)
    added = [name for name in after.split(",") if name not in before]
    assert (job.written, job.judged) == (files_of(report, *added), added)
    assert {(job.out / file).stat().st_ino for file in files_of(report, *before.split(","))} == inodes
    assert "nothing was done" in job.run(after, **flags).notes[-1]
    assert job.is_as_if_fresh(after, **flags)


@pytest.mark.parametrize(
    ("types", "flags"),
    [
        ("Q4_0,Q8_0", {"shard_size": "150kB", "context": 64}),
        ("Q4_0", {}),
        (None, {"format": "gguf", "bits": 5}),
        (None, {"bits": 3.5}),
        (None, {"format": "mlx"}),
    ],
    ids=str,
)
@pytest.mark.mostly_slow
def test_a_new_name_rounds_and_evaluates_nothing(types, flags, job):
    name = "A-name-that-is-long-enough-to-move-every-tensor-7B"
    first = job.run(types, **flags)
    report = job.run(types, name=name, **flags)
    assert (job.written, job.judged) == (set(), [])
    assert name in (job.out / "README.md").read_text() and "near chance" in first.notes[0] == report.notes[0]
    assert job.is_as_if_fresh(types, name=name, **flags)


def test_a_set_keeps_the_scales_and_notes_of_its_first_run_under_a_new_name(job):
    first = job.run("Q8_0", method="awq", no_eval=True)
    before = [tensor.data.tobytes() for tensor in gguf.GGUFReader(job.out / "model.gguf").tensors]
    report = job.run("Q4_0,Q8_0", method="awq", name="Two", no_eval=True)
    kept = gguf.GGUFReader(job.out / report.variants[1].files[0])
    assert [tensor.data.tobytes() for tensor in kept.tensors] == before and job.written == files_of(report, "Q4_0")
    assert kept.fields["general.name"].contents() == "Two"
    assert report.variants[1].tensors == first.tensors and any("AWQ" in (each.note or "") for each in first.tensors)


@slow
@pytest.mark.parametrize("after", ["Q4_0,Q8_0", "Q8_0,Q4_0"])
def test_a_set_still_has_one_mmproj(after, job, tmp_path):
    job.source = save_with_its_processor(wrapped("smolvlm"), tmp_path / "seeing")
    flags = {"method": "int4", "samples": None, "no_eval": True}
    job.run("Q4_0", **flags)
    report = job.run(after, name="Two", **flags)
    assert job.written == files_of(report, "Q8_0") and len(list(job.out.glob("mmproj*"))) == 1
    assert job.is_as_if_fresh(after, name="Two", **flags)


@slow
def test_a_type_is_added_after_a_template(job, tmp_path):
    _, job.source, template = with_own_template("qwen3.5", tmp_path / "own")
    job.run("Q4_0", template=template, no_eval=True)
    report = job.run("Q4_0,Q8_0", template=template, name="Two", no_eval=True)
    assert job.written == files_of(report, "Q8_0")
    assert job.is_as_if_fresh("Q4_0,Q8_0", template=template, name="Two", no_eval=True)


def test_a_run_that_would_lose_a_model_needs_overwrite(job):
    job.run("Q4_0,Q8_0", no_eval=True)
    before = snapshot(job.out)
    for types, flags, cause in [
        ("Q4_0,Q5_1", {}, "holds Q8_0, which this run would drop"),
        ("Q5_1", {}, "another source.*To add a type"),
        ("Q4_0,Q8_0,Q5_1", {"seed": 1}, "another source"),
        ("Q4_0,Q8_0", {"samples": 2, "name": "Two"}, "another source"),
    ]:
        with pytest.raises(qtool.InputError, match=cause):
            job.run(types, no_eval=True, **flags)
    assert snapshot(job.out) == before
    damaged = next(job.out.glob("*Q8_0.gguf"))
    damaged.write_bytes(damaged.read_bytes()[:-40] + b"x" * 40)
    with pytest.raises(qtool.InputError, match="damaged"):
        job.run("Q4_0,Q8_0,Q5_1", no_eval=True)


@slow
def test_a_name_that_would_break_the_budget_is_refused(job):
    flags = {"format": "gguf", "no_eval": True}
    flags["max_size"] = job.run(output="other", max_size="330kB", **flags).output_bytes
    job.run(**flags)
    before = snapshot(job.out)
    with pytest.raises(qtool.InputError, match="would exceed its size budget"):
        job.run(name="x" * 120, **flags)
    assert snapshot(job.out) == before


@slow
def test_the_user_s_files_names_and_links_stay(job, tmp_path):
    flags = {"method": "int4", "samples": None, "no_eval": True}
    first, second = (each.files[0] for each in job.run("Q4_0,Q8_0", **flags).variants)
    (job.out / "notes.txt").write_text("Mine.")
    (job.out / first).rename(job.out / "mine.gguf")
    (job.out / second).rename(tmp_path / "far.gguf")
    (job.out / second).symlink_to("../far.gguf")
    (in_the_way := job.out / first.replace("Q4_0", "Q5_1")).write_text("Mine too.")
    with pytest.raises(qtool.InputError, match="qtool did not write"):
        job.run("Q4_0,Q8_0,Q5_1", **flags)
    in_the_way.unlink()
    before = weight_bytes(job.out)
    job.run("Q4_0,Q8_0,Q5_1", **flags)
    assert weight_bytes(job.out) == before | {in_the_way.name: in_the_way.read_bytes()}
    assert (job.out / second).is_symlink() and failures(qtool.verify(job.out, quick=True)) == {}
    job.run("Q4_0,Q8_0,Q5_1", name="Two", **flags)
    assert job.written == set() and (job.out / "notes.txt").read_text() == "Mine."
    assert (job.out / "mine.gguf").read_bytes() + (tmp_path / "far.gguf").read_bytes() == b"".join(
        before[name] for name in ("mine.gguf", second)
    )
    assert failures(qtool.verify(job.out, quick=True)) == {}


@slow
def test_a_file_that_the_user_has_given_its_name_in_the_set_is_not_in_the_way(job):
    name = job.run("Q4_0,Q8_0", "other", no_eval=True).variants[0].files[0]
    job.run("Q4_0", no_eval=True)
    (job.out / "model.gguf").rename(job.out / name)
    job.run("Q4_0,Q8_0", no_eval=True)
    assert name not in job.written and job.is_as_if_fresh("Q4_0,Q8_0", no_eval=True)


@pytest.mark.parametrize(
    ("owner", "step"), [(Journal, "record"), (Workspace, "publish")], ids=["rounding", "publishing"]
)
@pytest.mark.mostly_slow
def test_an_interrupted_addition_loses_nothing_and_resumes(owner, step, job, monkeypatch):
    job.run("Q4_0", no_eval=True)
    before = snapshot(job.out)
    record = Journal.record

    def stop(*arguments):
        if owner is Journal:
            record(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, step, stop)
        job.run("Q4_0,Q8_0", no_eval=True)
    assert snapshot(job.out) == before
    report = job.run("Q4_0,Q8_0", no_eval=True)
    assert "Resumed" in "".join(report.notes) and job.written <= files_of(report, "Q8_0")
    assert job.is_as_if_fresh("Q4_0,Q8_0", no_eval=True)


@slow
@pytest.mark.parametrize(
    ("settled_types", "judged"), [(["Q8_0"], ["Q4_0", "Q4_0", "Q8_0"]), (["Q4_0"], ["Q4_0"])], ids=str
)
def test_all_of_a_set_is_graded_on_one_text(settled_types, judged, job, monkeypatch):
    """The first look settles the grade of only one type."""
    monkeypatch.setattr(evaluate, "is_settled", lambda evaluation, limit: job.judged[-1] in settled_types)
    job.run("Q8_0", eval_samples=None)
    report = job.run("Q8_0,Q4_0", eval_samples=None)
    assert job.judged == judged and report.evaluation_text.windows > 8
    assert report.variants[0].evaluation.tokens == report.variants[1].evaluation.tokens


@slow
def test_verdicts_are_kept_only_while_they_stand(job):
    graded = job.run("Q4_0").evaluation
    report = job.run("Q8_0,Q4_0", no_eval=True)
    assert [each.evaluation for each in report.variants] == [None, graded]
    assert failures(qtool.verify(job.out)) == {}
    job.run("Q8_0,Q4_0,Q5_1", eval_samples=2)
    assert job.judged == ["Q8_0", "Q4_0", "Q5_1"]
    remove_private_record(read_report(job.out), job.out)
    job.run("Q8_0,Q4_0,Q5_1", eval_samples=2, name="Two")
    assert (job.written, len(job.judged)) == (set(), 3)


@slow
def test_a_plan_says_what_would_be_kept(job):
    job.run("Q4_0", no_eval=True)
    assert "holds Q4_0, so only the other" in job.run("Q4_0,Q8_0", no_eval=True, device="meta").notes[-1]
    assert "only be renamed" in job.run("Q4_0", no_eval=True, name="Two", device="meta").notes[-1]
    assert "needs --overwrite" in job.run("Q8_0", no_eval=True, device="meta").notes[-1]


@slow
def test_a_set_with_no_fingerprints_of_its_models_is_known_as_a_whole(job):
    job.run("Q4_0,Q8_0", no_eval=True)
    content = json.loads((job.out / "qtool-report.json").read_text())
    for run in (content["run"], *(variant.pop("run") for variant in content["variants"])):
        del run["model_fingerprint"], run["evaluation_fingerprint"], run["weight_files"]
    write_report(Report.model_validate(content | {"private_record": None}), job.out)
    assert job.run("Q4_0,Q8_0").evaluation and job.written == set()
    report = job.run("Q4_0,Q8_0,Q5_1")
    assert (job.written, job.judged) == (files_of(report, "Q5_1"), ["Q5_1"])
