import re
import shlex
from pathlib import Path

import pytest
import typer
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from qtool import cli
from qtool.batch.jobs_file import read_jobs
from qtool.jobs.quantize.run import run_job

DOCS = Path(__file__).parents[2] / "docs"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def examples(language):
    pattern = re.compile(rf"```{language}\n(.*?)```", re.DOTALL)
    pages = sorted(DOCS.glob("*.md"))
    return [
        pytest.param(code, id=f"{p.stem}-{i}") for p in pages for i, code in enumerate(pattern.findall(p.read_text()))
    ]


def shell_lines(*pages):
    return "".join(block for page in pages for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL))


@pytest.mark.filterwarnings("error::qtool.QtoolWarning")
@pytest.mark.parametrize("code", examples("python"))
def test_python_examples_run(code, source_of, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stock = AUTO_QUANTIZER_MAPPING["compressed-tensors"]
    monkeypatch.setitem(AUTO_QUANTIZER_MAPPING, "compressed-tensors", stock)  # put back after `import qtool.packed`
    exec(code.replace(MODEL, str(source_of())), {})


@pytest.mark.parametrize("text", examples("yaml"))
def test_recipes_and_batch_files_plan(text, command, source_of, tmp_path):
    (tmp_path / "example.yaml").write_text(text)
    if "jobs:" not in text:
        assert command("plan", source_of(), "--recipe", "example.yaml").code == 0
    for job in read_jobs(tmp_path / "example.yaml") if "jobs:" in text else ():
        assert run_job(source_of(), job, plan_only=True)[0].ok


def test_the_readme_s_commands_run(command, source_of):
    shown = shell_lines(DOCS.parent / "README.md").replace(MODEL, "MODEL")
    lines = re.findall(r"(?:^|&& )qtool ([^&\n]*)", shown.replace("MODEL", str(source_of())), re.M)
    short = {
        "quantize": ["--samples", 4, "--seq-len", 32],
        "compare": ["--seq-len", 32],
        "generate": ["--max-new-tokens", 4],
    }
    assert len(lines) > 4
    for words in (shlex.split(line, comments=True) for line in lines):
        assert command(*words, *short.get(words[0], [])).code == 0, words


def test_every_flag_in_the_manual_exists_and_every_flag_is_in_it():
    in_the_manual = {flag for page in DOCS.glob("*.md") for flag in re.findall(r"--[\w-]+", page.read_text())}
    commands = typer.main.get_command(cli.app).commands
    flags = {name: {flag for each in command.params for flag in each.opts} for name, command in commands.items()}
    for name, rest in re.findall(r"^qtool (\w+) ([^#&\n]*)", shell_lines(*DOCS.glob("*.md")), re.M):
        assert set(re.findall(r"--[\w-]+", rest)) <= flags[name]
    assert {flag for each in flags.values() for flag in each if flag.startswith("--")} - in_the_manual <= {"--output"}


@pytest.mark.parametrize("page", [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        titles = re.findall(r"^#+ (.*)", (page.parent / (file or page.name)).read_text(), re.M)
        assert heading in ("", *(re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles)), file
