"""llama.cpp's converter, for tiny models. `converter.py CONVERTER_FOLDER TYPE SOURCE...` writes each SOURCE.gguf.

It is a program of its own, since the converter brings its own copy of the gguf package.
"""

import sys
import traceback
from pathlib import Path


def has_mtp_layers(source):
    from safetensors import safe_open

    with safe_open(source / "model.safetensors", "pt") as file:
        return any("mtp." in name or "eh_proj" in name for name in file.keys())  # noqa: SIM118


def main(converter, kind, *sources):
    sys.path[:0] = [converter, f"{converter}/gguf-py"]
    import gguf
    import torch
    from conversion import ModelBase, ModelType, get_model_architecture, get_model_class

    load = ModelBase.load_hparams

    def with_older_keys(*arguments, **options):
        """It reads the rotated share of a head under keys that transformers no longer writes."""
        settings = load(*arguments, **options)
        share = (settings.get("rope_parameters") or {}).get("partial_rotary_factor")
        return settings | ({"rotary_pct": share, "partial_rotary_factor": share} if share else {})

    ModelBase.load_hparams = staticmethod(with_older_keys)
    for source in map(Path, sources):
        try:
            settings = ModelBase.load_hparams(source, False)
            stock = get_model_class(get_model_architecture(settings, ModelType.TEXT))
            # A class of its own for each source, since the converter keeps state in its classes.
            family = type(stock.__name__, (stock,), {"model_arch": stock.model_arch})
            # Without --no-mtp, it demands MTP layers of the families that are published with some.
            family.no_mtp = family.supports_mtp_export and not has_mtp_layers(source)
            # The converter knows real tokenizers by a hash, and the tiny models have a plain byte-level one.
            family.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
            family.set_vocab = lambda self: self._set_vocab_gpt2()
            with torch.inference_mode():
                family(source, gguf.LlamaFileType[kind], Path(f"{source}.gguf")).write()
        except Exception:
            print(source.name, traceback.format_exc(limit=-1))


if __name__ == "__main__":
    main(*sys.argv[1:])
