"""Writes a folder for mlx-lm. The machine that writes it need not be a Mac.

python examples/for_mlx.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import sys

import qtool

report = qtool.quantize(sys.argv[1], output="out-mlx", format="mlx", samples=16)
print(f"Graded {report.evaluation.grade}. Run it with: {report.running_command}")
