import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import qtool

ROOT = Path(__file__).parents[2]


def test_imports_point_down_the_layers():
    done = subprocess.run(
        [Path(sys.executable).with_name("lint-imports"), "--no-cache"], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout


@pytest.mark.slow
def test_the_wheel_runs_the_main_job_away_from_the_checkout(source_of, tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    wheel = zipfile.ZipFile(next(tmp_path.glob("*.whl")))
    wheel.extractall(tmp_path / "site")
    assert {"qtool/py.typed", *(f"qtool/recipes/{path.name}" for path in ROOT.glob("recipes/*"))} <= set(
        wheel.namelist()
    )
    assert any(name.endswith("licenses/LICENSE") for name in wheel.namelist())
    program = "import qtool; import os; assert qtool.__file__.startswith(os.getcwd()); "
    program += (
        f"assert qtool.quantize({str(source_of())!r}, 'int4', rounding='compensated', samples=2, eval_samples=2).ok"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path / "site", check=True)


def test_every_public_name_resolves():
    assert all(getattr(qtool, name) for name in qtool.__all__)
