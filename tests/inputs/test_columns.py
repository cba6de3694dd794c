"""No column with text is dropped. What is read is looked for in the tokens that the model would get."""

import json
import random

import pandas as pd
import pytest
import torch
import transformers
from small_models import QUICK, build, opened, save, tokenizer

import qtool
from qtool.inputs.rows import read_rows
from qtool.inputs.text import Tokenizer


def saved(rows, tmp_path):
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return tmp_path / "a.jsonl"


def as_the_model_gets(file, source):
    found = Tokenizer(source, opened(source)[0]).windows("calibration", file, 1000, 2)
    return tokenizer().decode(found.ids.flatten()), " ".join(found.notes)


def texts(file):
    return [str(row.content) for row in read_rows(file, "calibration").rows]


@pytest.mark.parametrize(
    "columns",
    [
        ("problem", "solution", "answer"),
        ("input", "output"),
        ("instruction", "question", "response"),
        ("title", "text"),
        ("question", "answer", "reasoning"),
        ("prompt", "response_a", "response_b"),
        ("system", "text"),
    ],
    ids=", ".join,
)
def test_every_column_with_text_counts_and_the_plan_names_the_others(columns, source_of, tmp_path):
    draw = random.Random(str(columns))
    metadata = {"id": "c7e1-04", "label": "positive", "url": "https://example.org/a/b", "date": "2020-01-02 10:11:12"}
    rows = [{name: f"The {name} is about {draw.random()} here" for name in columns} | metadata for _ in range(3)]
    seen, notes = as_the_model_gets(
        saved([*rows, {columns[-1]: "The end of it all.", "text": "Bye."}], tmp_path), source_of()
    )
    assert [cell for row in rows for name in columns if (cell := row[name]) not in seen] == []
    assert not any(value in seen for value in metadata.values()) and "Left out: id, label, url, date." in notes


@pytest.mark.parametrize(
    "cell",
    ["\u8fd9\u662f\u4e00\u4e2a\u5f88\u957f\u7684\u95ee\u9898\u5417", "x=1\ny=2", {"a": ["deep in a nest of things"]}],
)
def test_text_without_spaces_code_and_nested_text_count(cell, tmp_path):
    assert len(texts(saved([{"text": "One.", "more": cell}], tmp_path))) == 2


@pytest.mark.parametrize("kind", ["encoder", "decoder"])
def test_an_embedder_calibrates_on_queries_and_passages_and_on_a_constant_prompt_once(kind, tmp_path):
    config = transformers.BertConfig(vocab_size=512, hidden_size=32, num_hidden_layers=1, num_attention_heads=1)
    source = save(transformers.BertModel(config) if kind == "encoder" else build("qwen3"), tmp_path / "source")
    (source / "modules.json").write_text("[]")
    rows = [{"query": f"q{n}", "pos": [f"p{n}"], "neg": [f"n{n}", f"m{n}"], "prompt": "Find it."} for n in range(9)]
    reader = Tokenizer(source, opened(source)[0])
    found = (reader.passages if kind == "encoder" else reader.windows)(
        "calibration", saved(rows, tmp_path), 999, 128 if kind == "encoder" else 32
    )
    seen = "".join(tokenizer().decode(ids) for batch in found.batches for ids in batch["input_ids"])
    assert all(f"{letter}{n}" in seen for letter in "qpnm" for n in range(4)) and seen.count("Find it.") == 1


def test_a_row_is_never_taken_for_the_header(source_of, command, tmp_path):
    (tmp_path / "a.csv").write_text("id,type,content\n1,text,A long message\n2,image,Another\n")
    refused = command("plan", source_of(), "--calib", "a.csv")
    assert (refused.code, "id, type, content" in refused.err, "--calib-column" in refused.err) == (2, True, True)
    named = command("plan", source_of(), "--calib", "a.csv", "--calib-column", "Type, content").out
    assert "text<s>A long message<s>image" in named and "Left out: id." in named


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "records"])
@pytest.mark.parametrize("index", [None, ["a", "b"]])
def test_json_as_pandas_lays_it_out(orient, index, tmp_path):
    pd.DataFrame({"text": ["first", "second"], "n": [1, 2]}, index).to_json(tmp_path / "a.json", orient=orient)
    assert texts(tmp_path / "a.json") == ["first", "second"]


def test_json_as_lists_by_column(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"text": ["first", "second"]}))
    assert texts(tmp_path / "a.json") == ["first", "second"]


@pytest.mark.parametrize("others", ["", "\t1"])
@pytest.mark.parametrize(
    "lines", [['"Closed" and more', '"Open', "Plain"], ['"Open', "Swallowed", 'It is 5"', "Last"], ['"Whole"', "Next"]]
)
def test_a_tsv_has_one_row_a_line_whatever_its_quotation_marks(lines, others, tmp_path):
    (tmp_path / "a.tsv").write_text("".join(f"{line}{others}\n" for line in ["text", *lines]))
    assert texts(tmp_path / "a.tsv") == lines


@pytest.mark.parametrize("others", [{}, {"n": [1, 2, 3]}])
def test_a_tsv_that_pandas_quoted_gives_its_cells(others, tmp_path):
    cells = ['"Open', "Two\nlines, and\n\nmore", 'It is 5"']
    pd.DataFrame({"text": cells, **others}).to_csv(tmp_path / "a.tsv", sep="\t", index=False)
    assert texts(tmp_path / "a.tsv") == cells


def test_a_column_that_is_there_twice_is_refused(tmp_path):
    (tmp_path / "a.csv").write_text("text,text\nOne,Other\n")
    with pytest.raises(qtool.InputError, match="a column twice"):
        texts(tmp_path / "a.csv")


@torch.no_grad()
def test_prompts_may_be_chats_with_tools(source, tmp_path):
    (source / "chat_template.jinja").write_text(
        "{{ tools[0].function.name }}{% for m in messages %}[{{ m.role }}] {{ m.content }}{% endfor %}"
    )
    asked, tools = [{"role": "user", "content": "Time?"}], [{"type": "function", "function": {"name": "clock"}}]
    file = saved([{"messages": [*asked, {"role": "assistant", "content": "Noon."}], "tools": tools}], tmp_path)
    (reply,) = qtool.quantize(source, "int8", tmp_path / "out", prompts=file, **QUICK).evaluation.replies
    own = transformers.AutoTokenizer.from_pretrained(source)
    ids = own.apply_chat_template(asked, tools=tools, add_generation_prompt=True, return_tensors="pt").input_ids
    expected = transformers.AutoModelForCausalLM.from_pretrained(source).generate(ids, max_new_tokens=4)
    assert (reply.prompt, reply.float) == ("Time?", own.decode(expected[0, ids.shape[1] :]).strip())
