"""Templates for tests: llama.cpp's converter's, qtool's own float files, and edited copies of either."""

import os
import subprocess
import sys

import gguf
import numpy as np
import pytest
from laptop_models import family_model
from small_models import SUPPORT, save

import qtool

needs_the_converter = pytest.mark.skipif("LLAMA_CPP_SOURCE" not in os.environ, reason="LLAMA_CPP_SOURCE is not set")


def convert(*sources):
    """Writes SOURCE.gguf beside each source, with llama.cpp's converter."""
    program = [sys.executable, SUPPORT / "converter.py", os.environ["LLAMA_CPP_SOURCE"], "MOSTLY_F16"]
    subprocess.run([*program, *sources], check=True, stderr=subprocess.DEVNULL)


def with_own_template(family, folder, **changes):
    """qtool's own float file, which the other tests hold against transformers, serves where there is no converter."""
    model = family_model(family, **changes)
    qtool.quantize(save(model, folder / "source"), output=folder / "floats", gguf_type="F16", no_eval=True)
    return model, folder / "source", folder / "floats/model.gguf"


def rewritten(template, target, edit=lambda tensors, entries: None, **writer_options):
    """Writes a copy of a GGUF file. `edit` changes its arrays and its metadata in place, each as a dict."""
    reader = gguf.GGUFReader(template)
    fields = {key: field for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    entries = {key: field.contents() for key, field in fields.items()}
    tensors = {tensor.name: np.array(tensor.data) for tensor in reader.tensors}
    edit(tensors, entries)
    writer = gguf.GGUFWriter(target, entries.pop("general.architecture"), **writer_options)
    for key, value in entries.items():
        types = fields[key].types if key in fields else [gguf.GGUFValueType.get_type(value)]
        writer.add_key_value(key, value, types[0], types[-1] if types[1:] else None)
    for name, values in tensors.items():
        writer.add_tensor(name, np.ascontiguousarray(values))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target
