"""A Llama checkpoint's tensors as an fp16 GGUF, for timing `llama-quantize`. It is not a model that would run."""

import json
import sys
from pathlib import Path

import gguf
from safetensors.torch import load_file

folder, output = map(Path, sys.argv[1:])
config = json.loads((folder / "config.json").read_text())
writer = gguf.GGUFWriter(output, "llama")
writer.add_block_count(config["num_hidden_layers"])
writer.add_context_length(config["max_position_embeddings"])
writer.add_embedding_length(config["hidden_size"])
writer.add_feed_forward_length(config["intermediate_size"])
writer.add_head_count(config["num_attention_heads"])
writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
for name, tensor in load_file(folder / "model.safetensors").items():
    writer.add_tensor(
        names.get_name(name, [".weight"]), (tensor.half() if tensor.dim() > 1 else tensor.float()).numpy()
    )
writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()
