"""The same conversations, in every shape and kind of file."""

import bz2
import copy
import csv
import gzip
import io
import json
import lzma

import pyarrow
import pytest
from pyarrow import parquet
from small_models import opened, tokenizer
from tokenizers import processors

import qtool
from qtool.inputs import data_files
from qtool.inputs.rows import read_rows
from qtool.inputs.text import Tokenizer

PAIRS = [("Add them.\n\n2, 3", 'It is "5";\nsurely.'), ("Caf\u00e9?", "Shut.")]
EXPECTED = "".join(f"<s>[user] {asked}\n[assistant] {answer}\n<s>" for asked, answer in PAIRS)


def turns(asked, answer, role="role", content="content", names=("user", "assistant")):
    return [{role: name, content: text} for name, text in zip(names, (asked, answer), strict=True)]


SHAPES = {
    "messages": lambda q, a: {"messages": turns(q, a)},
    "parts": lambda q, a: {"messages": turns([{"type": "text", "text": q}], [{"type": "text", "text": a}])},
    "ShareGPT": lambda q, a: {"conversations": turns(q, a, "from", "value", ("human", "gpt"))},
    "ShareGPT as messages": lambda q, a: {"messages": turns(q, a, "from", "value", ("human", "gpt"))},
    "Alpaca": lambda q, a: {"Instruction": q.partition("\n\n")[0], "input": q.partition("\n\n")[2], "output": a},
    "completion": lambda q, a: {"prompt": q, "completion": a},
    "turns": lambda q, a: {"prompt": turns(q, a)[:1], "completion": turns(q, a)[1:]},
    "preference": lambda q, a: {"prompt": q, "chosen": a, "rejected": "No."},
    "whole preference": lambda q, a: {"prompt": q, "chosen": turns(q, a), "rejected": turns(q, "No.")},
}


def as_lines(rows):
    return "\n".join(map(json.dumps, rows)).encode()


def as_table(rows, delimiter):
    writer = csv.DictWriter(text := io.StringIO(), rows[0], delimiter=delimiter)
    writer.writeheader()
    writer.writerows(
        {key: cell if isinstance(cell, str) else json.dumps(cell) for key, cell in row.items()} for row in rows
    )
    return text.getvalue().encode("utf-8-sig")


def as_parquet(rows, **options):
    parquet.write_table(pyarrow.Table.from_pylist(rows), content := io.BytesIO(), **options)
    return content.getvalue()


FILES = {
    "a.jsonl": as_lines,
    "a.ndjson": as_lines,
    "lines.json": as_lines,
    "a.json": lambda rows: json.dumps(rows, indent=1).encode(),
    "a.csv": lambda rows: as_table(rows, ","),
    "a.tsv": lambda rows: as_table(rows, "\t"),
    "a.parquet": as_parquet,
    "A.JSONL.GZ": lambda rows: gzip.compress(as_lines(rows)),
    "a.jsonl.xz": lambda rows: lzma.compress(as_lines(rows)),
    "a.jsonl.zst": lambda rows: pyarrow.compress(as_lines(rows), "zstd", asbytes=True),
    "a.csv.bz2": lambda rows: bz2.compress(as_table(rows, ";")),
}


@pytest.fixture
def read(source, tmp_path):
    """The first window of a file, through the source's tokenizer as it is at the time."""
    skeleton = opened(source)[0]

    def read(name, content=None, count=1, length=128):
        if content is not None:
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        found = Tokenizer(source, skeleton).windows("calibration", tmp_path / name, count, length)
        read.notes, read.ids = " ".join(found.notes), found.ids
        return tokenizer().decode(found.ids[0])

    return read


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_in_every_kind_of_file_gives_the_same_tokens(shape, read):
    rows = [SHAPES[shape](*pair) for pair in PAIRS]
    assert {name: read(name, save(rows)) for name, save in FILES.items()} == dict.fromkeys(FILES, EXPECTED)


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.csv"])
def test_tools_and_their_calls_reach_the_template_or_a_note_says_that_it_drops_them(name, read, source):
    call = {"type": "function", "function": {"name": "clock", "arguments": '{"zone": "UTC"}'}}
    messages = [{"role": "user", "content": "Time?"}, {"role": "assistant", "content": None, "tool_calls": [call]}]
    content = FILES[name]([{"messages": messages, "tools": [{"type": "function", "function": {"name": "clock"}}]}])
    assert "None" not in read(name, content) and "data's tools" in read.notes and "data's tool calls" in read.notes
    (source / "chat_template.jinja").write_text(
        "{{ tools[0].function.name }}|{% for m in messages %}{{ m.content + '|' }}"
        "{% if 'tool_calls' in m %}{{ m.tool_calls[0].function.arguments.zone }}{% endif %}{% endfor %}"
    )
    assert read(name) == "clock|Time?||UTC<s>" and "leaves out" not in read.notes


def test_a_chat_that_renders_empty_is_never_accepted(read, source):
    with pytest.raises(qtool.InputError, match="line 1: a message needs"):
        read("a.jsonl", json.dumps({"messages": [{"role": "user", "body": "Why?"}]}))
    (source / "chat_template.jinja").write_text(
        "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    )
    with pytest.raises(qtool.InputError, match=r"drops all its messages.*customer"):
        read("a.jsonl", json.dumps({"messages": [{"role": "customer", "content": "Why?"}]}))


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", 'text\r\nWell, yes\r\n"No; never"\r\n', "Well, yes<s>No; never<s>"),
        ("a.csv", "My export, May\n\nid;text\n1;Well, yes\n", "Well, yes<s>"),
        ("a.jsonl", '{"text": 1984}', "1984<s>"),
        ("a.md", "# Notes\n", "# Notes\n"),
    ],
)
def test_files_as_people_save_them(name, content, expected, read):
    assert read(name, content) == expected


def test_a_folder_s_data_is_read_and_its_housekeeping_is_not(read, tmp_path):
    (tmp_path / "data").mkdir()
    for name in ("notes.md", "LICENSE.txt", "requirements.txt"):
        (tmp_path / "data" / name).write_text("Not data.")
    (tmp_path / "data/data.jsonl.gz").write_bytes(FILES["A.JSONL.GZ"]([SHAPES["messages"](*pair) for pair in PAIRS]))
    assert read("data") == EXPECTED
    assert "files are data.jsonl.gz. Not read: LICENSE.txt, notes.md, requirements.txt." in read.notes


def test_a_window_of_plain_text_begins_with_the_bos_that_the_tokenizer_adds(read, source):
    assert "<s>" not in read("a.txt", "The tide went out. " * 40, 4, 16)
    own = copy.deepcopy(tokenizer())
    own.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    own.save_pretrained(source)
    read("a.txt", None, 4, 16)
    assert (read.ids == 0).tolist() == [[True] + [False] * 15] * 4


def test_the_plan_alone_shows_the_first_sample_of_the_column_asked_for(command, source_of, tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": "Other.", "Body": "A secret."}))
    job = [source_of(), "--calib", "a.jsonl", "--calib-column", "body", "--no-eval"]
    assert "A secret.<s>" in command("plan", *job).out
    assert command("quantize", *job).code == 0
    assert not any(b"secret" in file.read_bytes() for file in (tmp_path / "out").iterdir())


@pytest.mark.parametrize(
    ("name", "is_spread"),
    [
        ("a.jsonl", True),
        ("a.parquet", True),
        ("a.txt", True),
        ("a.json", False),
        ("a.csv", False),
        ("A.JSONL.GZ", False),
    ],
)
def test_only_a_part_of_a_large_file_is_read(name, is_spread, tmp_path, monkeypatch):
    for home in (data_files, qtool.inputs.rows):
        monkeypatch.setattr(home, "WHOLE_BYTES", 50_000)
    rows = [{"text": f"\u00e9\u00e9 row {number:06} \u00e9\u00e9"} for number in range(30_000)]
    savers = FILES | {
        "a.txt": lambda rows: "\n".join(row["text"] for row in rows).encode(),
        "a.parquet": lambda rows: as_parquet(rows, row_group_size=3000),
    }
    (tmp_path / name).write_bytes(savers[name](rows))
    found = read_rows(tmp_path / name, "calibration", wanted=10_000)
    text = " ".join(row.content for row in found.rows)
    numbers = [int(word) for word in text.split() if len(word) == 6 and word.isdigit()]
    assert 5_000 < len(text) < 25_000 and len(set(numbers)) == len(numbers)
    assert (max(numbers) > 25_000, "part of it" in found.notes[-1]) == (is_spread, True)


def test_a_table_in_a_markdown_fence_is_the_table(tmp_path):
    (tmp_path / "rows.csv").write_text("```csv\ntext,id\nSome words,1\n```\n")
    assert [row.content for row in read_rows(tmp_path / "rows.csv", "calibration").rows] == ["Some words"]


def test_arguments_stay_text_for_a_chat_template_that_joins_them_as_text(read, source):
    template = "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}{{ '(' + c.function.arguments }}"
    (source / "chat_template.jinja").write_text(template := template + "{% endfor %}{% endfor %}")
    call = {"type": "function", "function": {"name": "add", "arguments": '{"a":1,  "b": 2}'}}
    messages = [{"role": "user", "content": "Add."}, {"role": "assistant", "content": "So:", "tool_calls": [call]}]
    expected = tokenizer().apply_chat_template(messages, chat_template=template, tokenize=False)
    assert read("a.jsonl", json.dumps({"messages": messages})).removesuffix("<s>") == expected


@pytest.mark.parametrize(("name", "form"), [("a.jsonl", "{}\n"), ("a.json", "[{}]")])
def test_a_valid_row_of_40_mb_is_refused_for_its_size(name, form, tmp_path):
    (tmp_path / name).write_text(form.format(json.dumps({"text": "Some words" * 4_000_000})))
    with pytest.raises(qtool.InputError, match=r"over the limit of \d+ MiB"):
        read_rows(tmp_path / name, "calibration")
