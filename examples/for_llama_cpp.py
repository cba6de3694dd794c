"""Writes two GGUF files from one calibration, and grades each.

python examples/for_llama_cpp.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import sys

import qtool

report = qtool.quantize(sys.argv[1], output="out-gguf", gguf_type="Q4_0,Q8_0", samples=16)
for variant in report.variants:
    print(f"{variant.name}: KL {variant.evaluation.kl:.4f}. Run it with: {variant.running_command}")
