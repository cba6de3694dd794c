"""Spends 3.5 bits a weight where they help most, and counts the layers that got each scheme.

python examples/fit_a_size.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import sys
from collections import Counter

import qtool

report = qtool.quantize(sys.argv[1], output="out-small", bits=3.5, samples=16)
print(f"{report.bits_per_weight} bits a weight, graded {report.evaluation.grade}")
for scheme, layers in Counter(entry.scheme for entry in report.tensors if entry.quantized).most_common():
    print(f"{layers} layers in {scheme}")
