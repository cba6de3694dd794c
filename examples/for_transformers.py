"""Quantizes a model to 4 bits, and opens the result with transformers alone.

python examples/for_transformers.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

import qtool

report = qtool.quantize(sys.argv[1], method="awq", output="out", samples=16)
print(f"{report.output_bytes / 1e6:.0f} MB, graded {report.evaluation.grade}")

model = AutoModelForCausalLM.from_pretrained("out")
tokenizer = AutoTokenizer.from_pretrained("out")
prompt = tokenizer("The sky is blue because", return_tensors="pt")
print(tokenizer.decode(model.generate(prompt.input_ids, max_new_tokens=16)[0]))
