import subprocess
import sys
import zipfile
from pathlib import Path

import qtool

ROOT = Path(__file__).parents[1]


def test_imports_point_down_the_layers():
    done = subprocess.run(
        [Path(sys.executable).with_name("lint-imports"), "--no-cache"], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout


def test_the_wheel_carries_the_recipes_and_the_text(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    carried = set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
    assert {f"qtool/recipes/{path.name}" for path in ROOT.glob("recipes/*")} <= carried
    assert {path.relative_to(ROOT).as_posix() for path in ROOT.glob("qtool/corpus/*/*.txt")} <= carried


def test_every_public_name_resolves():
    assert all(getattr(qtool, name) for name in qtool.__all__)
