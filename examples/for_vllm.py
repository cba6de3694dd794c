"""Writes FP8 weights and inputs, which need no calibration, and says where vLLM runs them.

python examples/for_vllm.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import sys

import qtool

report = qtool.quantize(sys.argv[1], method="fp8-dynamic", output="out-vllm")
in_vllm = report.runs_on["vllm"]
print(in_vllm.command)
for claim in in_vllm.claims:
    print(f"- {claim.text} ({claim.basis})")
