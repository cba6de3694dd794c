"""The sweep's checks on the architectures that differ the most."""

import pytest
from small_models import save
from sweep import sweep
from tiny_configs import tiny_model

import qtool
from qtool.common.libraries import is_older

EXPECTED = {
    "bloom": "passes",
    "falcon": "passes",
    "gemma3": "passes",
    "gemma3n_text": "passes",
    "gpt_neox": "passes",
    "olmo2": "passes",
    "deepseek_v3": "passes",
    "mixtral": "passes",
    "qwen3_next": "passes",
    "mamba": "passes",
    "llama4_text": "passes",
    "dbrx": "needs qtool.load",
    "jetmoe": "needs qtool.load",
    "gpt_oss": "needs qtool.load",
    "gpt2": "needs qtool.load",
}

OLD_LOADER_FAULTS = {
    "falcon": ("transformers", "5.27"),
    "mamba": ("transformers", "5.27"),
    "gemma3n_text": ("compressed-tensors", "0.21"),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return sweep(EXPECTED, tmp_path_factory.mktemp("sweep"))


@pytest.mark.parametrize("model_type", EXPECTED)
@pytest.mark.slow
def test_the_checks_hold(model_type, outcomes):
    if outcomes[model_type].status == "wrong" and is_older(*OLD_LOADER_FAULTS.get(model_type, ("torch", "0"))):
        assert outcomes[model_type].reasons[0].startswith("C: ")
        pytest.xfail("a fault of the older loader, of which the plan warns")
    assert outcomes[model_type].status == EXPECTED[model_type], outcomes[model_type].reasons


def test_what_a_stock_loader_would_get_wrong_is_settled_in_the_plan(tmp_path):
    source, flags = save(tiny_model("mamba"), tmp_path / "source"), {"device": "meta", "no_eval": True}
    with pytest.raises(qtool.InputError, match=r"reads a weight .*proj"):
        qtool.quantize(source, "nf4", tmp_path / "out", format="bitsandbytes", **flags)
    (tmp_path / "mixed.yaml").write_text("scheme: {type: int4}\nrules: [{match: in_proj, scheme: {type: int8}}]")
    with pytest.raises(qtool.InputError, match="only one scheme"):
        qtool.quantize(
            source, output=tmp_path / "out", recipe=tmp_path / "mixed.yaml", format="compressed-tensors", **flags
        )


@pytest.mark.parametrize("model_type", OLD_LOADER_FAULTS)
def test_the_plan_warns_of_an_installed_loader_that_is_too_old(model_type, tmp_path, monkeypatch):
    source, (package, _) = save(tiny_model(model_type), tmp_path / "source"), OLD_LOADER_FAULTS[model_type]
    for old in (package, None):
        monkeypatch.setattr("qtool.common.libraries.version", lambda name, old=old: "0.1" if name == old else "99")
        notes = qtool.quantize(source, "int4", tmp_path / "out", device="meta", no_eval=True).notes
        assert any(f"installed {package}" in note for note in notes) == bool(old)
