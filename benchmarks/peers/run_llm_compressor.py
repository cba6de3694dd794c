"""llm-compressor, to asymmetric int4 or a server's scheme; or by its fastest path, with no model loaded."""

import task
import torch
from compressed_tensors.quantization import QuantizationScheme
from datasets import Dataset
from llmcompressor import model_free_ptq, oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform.awq import AWQModifier
from llmcompressor.modifiers.transform.smoothquant import SmoothQuantModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

SERVED = {
    "fp8-dynamic": ("FP8_DYNAMIC", QuantizationModifier, False),
    "fp8-static": ("FP8", GPTQModifier, False),
    "w8a8": ("W8A8", GPTQModifier, True),
    "nvfp4": ("NVFP4", GPTQModifier, False),
    "nvfp4-smoothed": ("NVFP4", GPTQModifier, True),
    "nvfp4a16": ("NVFP4A16", GPTQModifier, False),
    "mxfp4": ("MXFP4", GPTQModifier, False),
    "mxfp4-smoothed": ("MXFP4", GPTQModifier, True),
}
"""Its preset, its rounding, and whether SmoothQuant comes first."""

args = task.arguments("rtn", "gptq", "awq", "model-free-int4", "model-free-fp8", "model-free-fp8-dynamic", *SERVED)
int4 = {"type": "int", "num_bits": 4, "symmetric": False, "strategy": "group", "group_size": args.group_size}
if args.method.startswith("model-free"):
    weights = int4 if args.method.endswith("int4") else int4 | {"type": "float", "num_bits": 8, "symmetric": True}
    is_preset = args.method.endswith("dynamic")
    scheme = "FP8_DYNAMIC" if is_preset else QuantizationScheme(targets=["Linear"], weights=weights)
    model_free_ptq(args.model, args.output, scheme, ignore=["model.embed_tokens", "lm_head"], device="cpu")
    raise SystemExit
if args.method in SERVED:
    preset, rounding, smooths = SERVED[args.method]
    stages = [SmoothQuantModifier(smoothing_strength=0.8 if preset == "W8A8" else 0.5)] if smooths else []
    stages.append(rounding(targets="Linear", scheme=preset, ignore=["lm_head"]))
else:
    left_float = ["lm_head", r"re:.*mlp\.gate$"]  # a mixture's routers
    rounding = GPTQModifier if args.method == "gptq" else QuantizationModifier
    stages = [rounding(config_groups={"linear": {"targets": ["Linear"], "weights": int4}}, ignore=left_float)]
if args.method == "awq":
    stages.insert(0, AWQModifier())
    if not torch.accelerator.is_available():
        torch.Tensor.pin_memory = lambda tensor: tensor  # its AWQ pins memory even where that cannot be done

model = AutoModelForCausalLM.from_pretrained(args.model)
tokenizer = AutoTokenizer.from_pretrained(args.model)
dtype = model.dtype
data = {}
if args.method not in ("rtn", "fp8-dynamic"):
    rows = task.windows(args.model, args.calib, args.samples, args.seq_len)
    data = {
        "dataset": Dataset.from_dict({"input_ids": rows, "attention_mask": torch.ones_like(rows)}),
        "num_calibration_samples": args.samples,
        "max_seq_length": args.seq_len,
    }
    if not torch.cpu.get_capabilities().get("avx512_bf16"):
        model.float()  # give the peer its faster dtype
        model.config.dtype = torch.float32  # it makes a mixture's experts anew, in this one
oneshot(model=model, processor=tokenizer, recipe=stages, **data)
exact = {name: scale.data for name, scale in model.named_parameters() if "global_scale" in name}
model.to(dtype)
for name, scale in exact.items():  # NVFP4's are fp32 in a model of any dtype
    model.get_parameter(name).data = scale
model.save_pretrained(args.output, save_compressed=True)
