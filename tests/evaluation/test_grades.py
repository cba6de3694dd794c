import json
import random

import pytest
from folders import edit_json, failures, reseal
from small_models import QUICK, build, save

import qtool
from qtool.evaluation.grade import GRADES, graded
from qtool.schema.report import Domain, Evaluation, Reply, TaskScore, Thinking, Thoughts, ToolCalls

SHORT = ["--device", "cpu", "--seq-len", 32, "--eval-samples", 4]


@pytest.fixture(scope="module")
def confident(tmp_path_factory):
    """Sure of its predictions, as a trained model is, so that two bits ruin it."""
    model = build(tie_word_embeddings=False)
    model.model.norm.weight.data.mul_(60)
    for layer in model.model.layers:
        layer.mlp.down_proj.weight.data.mul_(10)
    return save(model, tmp_path_factory.mktemp("confident"))


@pytest.fixture
def two_bits(confident, command, tmp_path):
    (tmp_path / "mine.yaml").write_text(command("recipes", "int4").out.replace("int4", "int2"))
    return ["quantize", confident, "--recipe", "mine.yaml", *SHORT]


def grade_of(**figures):
    plain = dict.fromkeys(("kl_stderr", "kl_median", "kl_p99", "ppl", "float_ppl")) | {"kl": 0.0, "top1": 1}
    found = Evaluation(**plain | {"tokens": 5000, "layers": [], "blocks": []} | figures)
    return graded(found, None, is_noise=False, calibrated=False).grade


def test_broken_fails_the_gate_and_verify_and_is_red(two_bits, command, tmp_path):
    made = command(*two_bits)
    assert (made.code, "broken" in made.out, "calibrated method" in made.out) == (1, True, True)
    assert command("verify", "out").code == 1
    assert '<header class="bad">' in (tmp_path / "out/qtool-report.html").read_text()


@pytest.mark.parametrize("by_recipe", [False, True])
def test_a_user_s_limit_takes_the_place_of_the_grade(by_recipe, two_bits, command, tmp_path):
    if by_recipe:
        (tmp_path / "mine.yaml").write_text("{scheme: {type: int2}, max_kl: 100}")
    made = command(*two_bits, "--json", *([] if by_recipe else ["--max-kl", 100]))
    assert (made.code, made.json["evaluation"]["grade"], made.json["gate"]) == (0, "broken", "max_kl")
    checked = command("verify", "out", "--json")
    assert (checked.code, checked.json["evaluation"]["grade"]) == (0, "broken")
    assert '<header class="bad">' in (tmp_path / "out/qtool-report.html").read_text()


def test_an_old_folder_keeps_the_gate_that_it_recorded(two_bits, command, tmp_path):
    def as_0_2_wrote_it(report):
        del report["gate"], report["evaluation"]["grade"]

    command(*two_bits, "--max-kl", 100)
    edit_json(tmp_path / "out/qtool-report.json", as_0_2_wrote_it)
    reseal(tmp_path / "out")
    assert command("verify", "out").code == command("verify", "out", "--quick").code == 0


def test_another_tool_s_folder_is_held_to_its_grade(two_bits, confident, command, tmp_path):
    command(*two_bits, "--max-kl", 100)
    (tmp_path / "out/qtool-report.json").unlink()
    assert "broken" in failures(qtool.verify("out", against=confident, **QUICK))["quality"]


def test_eight_bits_are_lossless_and_too_little_text_is_unjudged(source_of, tmp_path):
    assert qtool.quantize(source_of(), "int8", tmp_path / "out", **QUICK).evaluation.grade == "lossless"
    (tmp_path / "short.txt").write_text("Two words")
    report = qtool.quantize(source_of(), "int8", tmp_path / "out", eval=tmp_path / "short.txt")
    assert (report.ok, report.evaluation.grade, "--eval" in report.evaluation.next_step) == (True, "unjudged", True)
    assert json.loads((tmp_path / "out/qtool-report.json").read_text())["evaluation"]["grade"] == "unjudged"


@pytest.mark.parametrize("seed", range(3))
def test_no_figure_gets_a_better_grade_by_getting_worse(seed):
    draw = random.Random(seed)
    for _ in range(200):
        figures = {"kl": 10 ** draw.uniform(-4, 0), "kl_p99": 10 ** draw.uniform(-3, 1), "top1": draw.uniform(0.4, 1)}
        worse = figures | draw.choice([{"kl": figures["kl"] * 3}, {"kl_p99": figures["kl_p99"] * 3}, {"top1": 0.3}])
        assert GRADES.index(grade_of(**worse)) >= GRADES.index(grade_of(**figures))


FAULTY = [Reply(prompt="", float="Yes.", quantized="", faults=["empty"])] * 4
FALLEN = TaskScore(task="t", metric="acc", samples=900, float=0.7, quantized=0.5, difference_stderr=0.02, flipped=0.3)


def code(kl, tokens=1000):
    return {"code": Domain(kl=kl, kl_stderr=0, kl_p99=kl, top1=1, tokens=tokens)}


def calls(before, after, needless=0):
    return ToolCalls(
        cases=28, float=before + 4, quantized=after + 4 - needless, float_calls=before, quantized_calls=after
    )


def thinking(ends, answers=4, float_ends=0.9):
    before, after = (Thoughts(ends=a, tokens=80, answers=b) for a, b in ((float_ends, 4), (ends, answers)))
    return Thinking(cases=4, float=before, quantized=after)


@pytest.mark.parametrize(
    ("figures", "grade"),
    [
        ({"kl": 0.05, "domains": code(0.7)}, "broken"),
        ({"kl": 0.05, "domains": code(0.7, tokens=100)}, "close"),
        ({"tool_calls": calls(24, 11)}, "broken"),
        ({"tool_calls": calls(24, 20)}, "degraded"),
        ({"tool_calls": calls(24, 23)}, "close"),
        ({"tool_calls": calls(24, 24, needless=4)}, "degraded"),
        ({"tool_calls": calls(4, 0)}, "lossless"),
        ({"thinking": thinking(0.05)}, "broken"),
        ({"thinking": thinking(0.4)}, "degraded"),
        ({"thinking": thinking(0.9, answers=1)}, "broken"),
        ({"thinking": thinking(0, float_ends=0.01)}, "lossless"),
        ({"kl": 0.05}, "close"),
        ({"kl": None}, "broken"),
        ({"kl": 0.05, "kl_p99": 20}, "degraded"),
        ({"kl": 0.05, "top1": 0.3}, "degraded"),
        ({"kl": 0.3, "top1": 0.3}, "broken"),
        ({"kl": 0.05, "replies": FAULTY}, "degraded"),
        ({"tasks": [FALLEN]}, "degraded"),
        ({"tasks": [FALLEN.model_copy(update={"difference_stderr": 0.2})]}, "lossless"),
        ({"word_error": 0.8}, "broken"),
        ({"measure": "embeddings", "cosine": 0.5}, "broken"),
        ({"measure": "embeddings", "cosine": 0.9999, "neighbour_overlap": 0.3}, "broken"),
    ],
)
def test_each_kind_of_evidence_can_lower_the_grade(figures, grade):
    assert grade_of(**figures) == grade


@pytest.mark.slow
def test_the_evaluation_stops_early_only_where_that_settles_the_verdict(source_of, tmp_path):
    def windows(**flags):
        report = qtool.quantize(source_of(), "int8", tmp_path / "out", device="cpu", seq_len=128, **flags)
        assert report.evaluation.tokens == 127 * report.evaluation_text.windows
        return report.evaluation_text.windows, report.evaluation.kl

    count, kl = windows()
    verdict = qtool.verify(tmp_path / "out", device="cpu")
    assert (count, verdict.ok, verdict.evaluation.kl) == (8, True, pytest.approx(kl))
    assert windows(eval_samples=32)[0] == 32
    assert windows(max_kl=1.01 * kl)[0] == 32
