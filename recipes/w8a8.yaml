version: 2
description: int8 weights by channel and int8 inputs by token, for vLLM. Calibrates on text.
scheme:
  type: int8
  granularity: channel
  symmetric: true
  inputs: int8-token
transforms: [smoothing]
rounding: compensated  # with --rounding nearest, it needs no data
guide_windows: 8
