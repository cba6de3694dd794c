version: 2
description: fp8 weights and inputs, each with one stored scale, for vLLM. Calibrates on text.
scheme:
  type: fp8
  granularity: tensor
  inputs: fp8-static
rounding: compensated
