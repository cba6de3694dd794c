import copy
import json
import zlib
from pathlib import Path

import numpy as np
import pyarrow
import pytest
import torch
import transformers
from pyarrow import parquet
from small_models import opened, tokenizer
from tokenizers import processors

import qtool
from qtool.inputs.builtin import builtin_text
from qtool.inputs.text import Tokenizer

PROSE = "The tide went out.\nNobody noticed the caf\u00e9 had closed.\n" * 40


@pytest.fixture
def windows_of(source_of, tmp_path):
    reader = Tokenizer(source_of(), opened(source_of())[0])

    def read(name, content, count=4, length=16):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return reader.windows("calibration", tmp_path / name, count, length)

    return read


def test_windows_are_evenly_spread(windows_of):
    ids = tokenizer()(PROSE, add_special_tokens=False).input_ids
    stride = len(ids) // 16 // 4 * 16
    assert windows_of("a.txt", PROSE).ids.tolist() == [ids[i * stride : i * stride + 16] for i in range(4)]


def test_text_reads_the_same_however_it_was_saved(windows_of):
    assert torch.equal(windows_of("B.TXT", "\ufeff" + PROSE.replace("\n", "\r\n")).ids, windows_of("a.txt", PROSE).ids)
    clean = '{"text": "One row."}\n{"text": "And another."}'
    messy = '\ufeff{"Text": "One row."}\r\n\r\n{"text": ""}\r\n{"text": null}\r\n{"TEXT": "And another."}\r\n'
    assert torch.equal(windows_of("b.jsonl", messy, 1, 128).ids, windows_of("a.jsonl", clean, 1, 128).ids)


def test_rows_are_packed_and_chats_use_the_template(windows_of):
    rows = [{"text": "Hi"}, {"messages": [{"role": "User ", "Content": "Why?"}]}]
    ids = windows_of("a.jsonl", "\n".join(map(json.dumps, rows)), length=128).ids
    assert tokenizer().decode(ids[0]) == "Hi<s><s>[user] Why?\n<s>"


def test_a_chat_has_one_bos_where_both_the_template_and_the_tokenizer_add_it(source, tmp_path):
    own = copy.deepcopy(tokenizer())
    own.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    own.eos_token = "~"
    own.save_pretrained(source)
    assert transformers.AutoTokenizer.from_pretrained(source)("Why?").input_ids[0] == 0
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": [{"role": "user", "content": "Why?"}]}))
    ids = Tokenizer(source, opened(source)[0]).windows("calibration", tmp_path / "a.jsonl", 1, 128).ids
    assert own.decode(ids[0]) == "<s>[user] Why?\n~"


def test_windows_shrink_to_the_text_and_the_model(windows_of):
    windows = windows_of("a.txt", PROSE, count=999, length=4096)
    assert windows.ids.shape == (windows.tokens // 128, 128)
    assert len(windows.notes) == 2


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", " \n\n", "holds 0 tokens"),
        ("a.txt", b"caf\xe9", "not UTF-8"),
        ("a.txt", PROSE.encode("utf-16-le").replace(b"\xe9", b"e"), "NUL"),
        ("a.pdf", PROSE, r"must be a file in \.txt, .*\.jsonl"),
        ("a.jsonl", '{"text": "a"}\n{oops', "line 2 is not JSON"),
        ("a.jsonl", '{"body": "a"}', "line 1 needs a column.*body.*--calib-column"),
        ("a.csv", "id,text\n1,well, yes", "line 2 has 3 cells"),
        ("a.json", "[{},", "is not JSON"),
        ("a.json", "[" * 100_000, "is not JSON"),
        ("a.parquet", "text", "as Parquet"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_bad_text_names_its_fault(name, content, message, windows_of):
    with pytest.raises(qtool.InputError, match=message):
        windows_of(name, content)


def test_the_builtin_texts_are_long_and_unrepetitive():
    texts = {purpose: builtin_text(purpose) for purpose in ("calibration", "evaluation")}
    # Common tokenizers average under 4.6 bytes a token on these.
    assert len(texts["calibration"].encode()) > 48_000 * 4.4
    for text in texts.values():
        assert len(zlib.compress(text.encode())) > 0.4 * len(text.encode())


ROWS = ["The tide went out, slowly.", 'She said "no";\nthen left.', "Caf\u00e9 at 9"]
QUOTED = ['"' + row.replace('"', '""') + '"' for row in ROWS]
SAVED_AS = {
    "a.json": json.dumps([{"text": row} for row in ROWS], indent=1),
    "strings.json": json.dumps(ROWS),
    "a.csv": "id,text\n" + "".join(f"{number},{row}\n" for number, row in enumerate(QUOTED)),
    "EXCEL.CSV": "\ufeffsep=;\r\n Text ;id\r\n\r\n" + "".join(f"{row};1\r\n;\r\n" for row in QUOTED),
}


@pytest.fixture
def expected_rows():
    ids = [token for row in ROWS for token in (*tokenizer()(row, add_special_tokens=False).input_ids, 0)]
    return [ids]


@pytest.mark.parametrize("name", SAVED_AS)
def test_every_kind_of_table_gives_the_same_tokens(name, windows_of, expected_rows):
    windows = windows_of(name, SAVED_AS[name], 1, 128)
    assert (windows.ids.tolist(), windows.rows) == (expected_rows, 3)


def test_parquet_a_folder_and_a_data_set_with_a_named_column(source_of, expected_rows, tmp_path):
    (tmp_path / "data").mkdir()
    for name, rows in {"train-0.parquet": ROWS[:1], "train-1.parquet": ROWS[1:]}.items():
        parquet.write_table(pyarrow.table({"Body": rows, "text": ["other"] * len(rows)}), tmp_path / "data" / name)
    reader = Tokenizer(source_of(), opened(source_of())[0], "body")
    for origin in (tmp_path / "data", Path(f"hf:{tmp_path / 'data'}")):
        assert reader.windows("calibration", origin, 1, 128).ids.tolist() == expected_rows


@pytest.mark.parametrize("lengths", [[900] * 3, [3] * 200, [0, 900, 0, 3, 40]], ids=["long", "short", "mixed"])
def test_no_row_is_dropped_or_padded_and_the_report_counts_them(lengths, source_of, tmp_path):
    rows = ["~" * length for length in lengths]
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"text": row}) for row in rows))
    used = qtool.quantize(source_of(), device="meta", calib=tmp_path / "a.jsonl", seq_len=32).calibration_text
    filled = np.count_nonzero(lengths)
    assert (used.rows, used.tokens) == (filled, sum(lengths) + filled)
    assert used.windows == min(64, used.tokens // 32)


def test_overlap_of_the_two_texts_is_noted(source_of, tmp_path):
    (tmp_path / "a.txt").write_text(PROSE)
    (tmp_path / "shifted.txt").write_text("Well. " + PROSE)
    for evaluation, overlaps in ((tmp_path / "shifted.txt", True), (None, False)):
        notes = qtool.quantize(source_of(), device="meta", calib=tmp_path / "a.txt", eval=evaluation).notes
        assert any("is calibration data too" in note for note in notes) == overlaps
