version: 2
description: int4 weights in groups and int8 inputs by token, for vLLM. Calibrates on text.
scheme:
  type: int4
  symmetric: true
  inputs: int8-token
transforms: [smoothing]
rounding: compensated  # with --rounding nearest, it needs no data
