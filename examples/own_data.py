"""Calibrates on your own file, after a look at how it will be read.

python examples/own_data.py HuggingFaceTB/SmolLM2-135M-Instruct chats.jsonl
"""

import sys

import qtool

job = {"source": sys.argv[1], "output": "out-own", "calib": sys.argv[2], "samples": 16}
plan = qtool.quantize(**job, device="meta")
print(f"{plan.calibration_text.description}, starting with: {plan.calibration_text.first_sample!r}")
print(f"Graded {qtool.quantize(**job).evaluation.grade}")
