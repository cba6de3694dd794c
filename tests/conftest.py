import json
import os
import shutil
from collections import Counter
from functools import cache
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub.utils import _cache_assets
from small_models import QUICK, build, save

import qtool
from qtool import cli
from qtool.common.devices import using_threads
from qtool.evaluation import replies
from qtool.evaluation.engines.catalog import ENGINES

replies.REPLY_TOKENS = 4  # hundreds of runs evaluate a random model, whose replies say nothing


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in (item for item in items if item.path.parent.name == "outputs"):
        item.add_marker("consumer")
    cases = Counter()
    for item in (item for item in items if item.get_closest_marker("mostly_slow")):
        if cases[item.function] % 5:
            item.add_marker("slow")
        cases[item.function] += 1


@pytest.fixture(scope="session", autouse=True)
def own_assets(tmp_path_factory):
    """Private records stay out of the user's cache, in this process and in those that it starts."""
    place = str(tmp_path_factory.mktemp("assets"))
    os.environ["HF_ASSETS_CACHE"] = _cache_assets.HF_ASSETS_CACHE = place
    os.environ["QTOOL_CACHE_SIZE"] = "0"  # so that no test depends on which ran before it
    os.environ["QTOOL_CHECKPOINT_SECONDS"] = "0"  # so that an interrupted run has saved every finished block


@pytest.fixture
def measurement_cache(tmp_path, monkeypatch):
    """Turns on an empty cache of measurements, and returns its folder."""
    monkeypatch.setenv("QTOOL_CACHE_SIZE", "1GB")
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr(_cache_assets, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    return _cache_assets.cached_assets_path("qtool", "measurements")


@pytest.fixture
def engines():
    """Lets a test's results run in llama.cpp and mlx-lm."""


@pytest.fixture(autouse=True)
def no_engines_unless_asked(request, monkeypatch):
    """Starting an engine takes longer than most tests do."""
    if "engines" not in request.fixturenames:
        for engine in ENGINES.values():
            monkeypatch.setattr(engine, "why_missing", staticmethod(lambda: "the test leaves it out"))


@pytest.fixture(autouse=True)
def seeded():
    """So that no test's draws depend on which tests ran before it."""
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def source_of(tmp_path_factory):
    """The folder of a small float model. Shared between tests: copy it before changing it."""

    @cache
    def make(model_type="llama", dtype=torch.float32, **changes):
        return save(build(model_type, **changes), tmp_path_factory.mktemp(model_type), dtype)

    return make


@pytest.fixture
def source(source_of, tmp_path):
    return shutil.copytree(source_of(), tmp_path / "source")


@pytest.fixture(scope="session")
def shared_result(source_of, tmp_path_factory):
    folder = tmp_path_factory.mktemp("result") / "out"
    qtool.quantize(source_of(), "int4", folder, **QUICK)
    return folder


@pytest.fixture
def result(shared_result, tmp_path):
    return shutil.copytree(shared_result, tmp_path / "result")


@pytest.fixture
def two_threads():
    """For the kernels: the tests otherwise run on one thread each."""
    with using_threads(2):
        yield


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs the command line in `tmp_path`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")

    def run(*arguments):
        capsys.readouterr()
        code = cli.run([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(code=code, out=out, err=err, json=json.loads(out) if "--json" in arguments else None)

    return run
