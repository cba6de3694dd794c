import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[1] / "docs"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def examples(language):
    pattern = re.compile(rf"```{language}\n(.*?)```", re.DOTALL)
    pages = sorted(DOCS.glob("*.md"))
    return [
        pytest.param(code, id=f"{p.stem}-{i}") for p in pages for i, code in enumerate(pattern.findall(p.read_text()))
    ]


@pytest.mark.filterwarnings("error::qtool.QtoolWarning")
@pytest.mark.parametrize("code", examples("python"))
def test_python_examples_run(code, source_of, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(code.replace(MODEL, str(source_of())), {})


@pytest.mark.parametrize("recipe", examples("yaml"))
def test_recipe_examples_plan(recipe, command, source_of, tmp_path):
    (tmp_path / "example.yaml").write_text(recipe)
    assert command("plan", source_of(), "--recipe", "example.yaml").code == 0
