import os
import re
import subprocess
import sys

import pytest

import qtool

JOB = ["--method", "gptq", "--samples", 2, "--seq-len", 32, "--no-eval"]


def in_a_process(*arguments, **variables):
    inherited = {name: value for name, value in os.environ.items() if "COLOR" not in name}
    command = [sys.executable, "-m", "qtool", *arguments]
    return subprocess.run(command, env=inherited | variables, capture_output=True, text=True)


def test_the_version(command):
    assert command("--version").out == f"qtool {qtool.__version__}\n"


@pytest.mark.parametrize("name", ["quantize", "plan", "verify", "compare", "batch", "generate", "recipes"])
def test_help_has_examples_whose_flags_exist(name, command):
    options, _, examples = command(name, "-h").out.partition("Examples:")
    assert f"qtool {name}" in examples
    assert set(re.findall(r"--[\w-]+", examples)) <= set(re.findall(r"--[\w-]+", options))


@pytest.mark.parametrize(("typed", "offered"), [("qtool ver", "verify"), ("qtool quantize x --method gp", "gptq")])
def test_the_shell_completes_commands_and_methods(typed, offered):
    words = {"COMP_WORDS": typed, "COMP_CWORD": str(typed.count(" "))}
    assert in_a_process(_QTOOL_COMPLETE="complete_bash", **words).stdout.split() == [offered]


def test_no_color_is_honoured():
    colour, terminal = re.compile(r"\x1b\[[\d;]*3\dm"), {"FORCE_COLOR": "1", "TERM": "xterm"}
    assert colour.search(in_a_process("recipes", "absent", **terminal).stderr)
    assert not colour.search(in_a_process("recipes", "absent", NO_COLOR="1", **terminal).stderr)


def test_quiet_says_only_what_failed(command, source_of, tmp_path):
    done = command("quantize", source_of(), *JOB, "--quiet")
    assert (done.code, done.out, done.err, command("-q", "verify", "out", "--quick").out) == (0, "", "", "")
    (tmp_path / "out/tokenizer.json").unlink()
    assert "tokenizer.json is missing" in command("verify", "out", "--quick", "-q").out


def test_verbose_says_what_each_layer_got(command, source_of):
    assert "layers.1.mlp.down_proj: " in command("quantize", source_of(), *JOB, "-v").err
    assert "down_proj" not in command("quantize", source_of(), *JOB, "--overwrite").err


@pytest.mark.slow
def test_text_that_the_terminal_cannot_encode_is_escaped(source_of, tmp_path):
    (tmp_path / "text.txt").write_text("H\u00e9llo there", encoding="utf-8")
    command = [sys.executable, "-m", "qtool", "plan", source_of(), "--calib", "text.txt"]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONIOENCODING": "ascii"}, capture_output=True)
    assert (done.returncode, rb"H\xe9llo" in done.stdout) == (0, True)
