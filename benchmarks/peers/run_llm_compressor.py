"""llm-compressor, to asymmetric int4; or by its fastest path, with no model loaded, to int4 or FP8 in groups."""

import task
import torch
from compressed_tensors.quantization import QuantizationScheme
from datasets import Dataset
from llmcompressor import model_free_ptq, oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform.awq import AWQModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

args = task.arguments("rtn", "gptq", "awq", "model-free-int4", "model-free-fp8")
int4 = {"type": "int", "num_bits": 4, "symmetric": False, "strategy": "group", "group_size": args.group_size}
if args.method.startswith("model-free"):
    weights = int4 if args.method.endswith("int4") else int4 | {"type": "float", "num_bits": 8, "symmetric": True}
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    model_free_ptq(args.model, args.output, scheme, ignore=["model.embed_tokens", "lm_head"], device="cpu")
    raise SystemExit
rounding = GPTQModifier if args.method == "gptq" else QuantizationModifier
stages = [rounding(config_groups={"linear": {"targets": ["Linear"], "weights": int4}}, ignore=["lm_head"])]
if args.method == "awq":
    stages.insert(0, AWQModifier())
    if not torch.accelerator.is_available():
        torch.Tensor.pin_memory = lambda tensor: tensor  # its AWQ pins memory even where that cannot be done

model, tokenizer = AutoModelForCausalLM.from_pretrained(args.model), AutoTokenizer.from_pretrained(args.model)
dtype, data = model.dtype, {}
if args.method != "rtn":
    rows = task.windows(args.model, args.calib, args.samples, args.seq_len)
    data = {
        "dataset": Dataset.from_dict({"input_ids": rows, "attention_mask": torch.ones_like(rows)}),
        "num_calibration_samples": args.samples,
        "max_seq_length": args.seq_len,
    }
    if not torch.cpu.get_capabilities().get("avx512_bf16"):
        model.float()  # give the peer its faster dtype
oneshot(model=model, processor=tokenizer, recipe=stages, **data)
model.to(dtype).save_pretrained(args.output, save_compressed=True)
