version: 2
description: NVFP4 weights with float inputs, for vLLM. Calibrates on text.
scheme:
  type: nvfp4
transforms: [smoothing]
rounding: compensated  # with --rounding nearest, it needs no data
