import json
import zlib

import pytest
import torch
from small_models import opened, tokenizer

import qtool
from qtool.text import Tokenizer, builtin_text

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
    rows = [{"text": "Hi"}, {"messages": [{"role": "user", "content": "Why?"}]}]
    ids = windows_of("a.jsonl", "\n".join(map(json.dumps, rows)), length=128).ids
    assert tokenizer().decode(ids[0]) == "Hi<s><s>[user] Why?\n<s>"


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
        ("a.pdf", PROSE, r"\.txt or a \.jsonl"),
        ("a.jsonl", '{"text": "a"}\n{oops', "line 2 is not JSON"),
        ("a.jsonl", '{"body": "a"}', "line 1 needs a 'text'.*body"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_bad_text_names_its_fault(name, content, message, windows_of):
    with pytest.raises(qtool.InputError, match=message):
        windows_of(name, content)


def test_the_builtin_texts_are_long_unrepetitive_and_disjoint():
    texts = {purpose: builtin_text(purpose) for purpose in ("calibration", "evaluation")}
    # Common tokenizers average under 4.6 bytes a token on these.
    assert len(texts["calibration"].encode()) > 48_000 * 4.4
    assert len(texts["evaluation"].encode()) > 16_384 * 4.4
    runs = []
    for text in texts.values():
        assert len(zlib.compress(text.encode())) > 0.4 * len(text.encode())
        words = text.split()
        runs.append({tuple(words[i : i + 12]) for i in range(len(words) - 11)})
    assert not runs[0] & runs[1]
