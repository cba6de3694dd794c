version: 2
description: MXFP4 weights and inputs, for vLLM on Blackwell. Calibrates on text.
scheme:
  type: mxfp4
  inputs: mxfp4
transforms: [smoothing]
rounding: compensated  # with --rounding nearest, it needs no data
