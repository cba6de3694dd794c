version: 2
description: NVFP4 weights and inputs, for vLLM on Blackwell. Calibrates on text.
scheme:
  type: nvfp4
  inputs: nvfp4
transforms: [smoothing]
rounding: compensated
