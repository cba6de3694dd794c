version: 2
description: MXFP8 weights and inputs, for vLLM on Blackwell. Needs no data.
scheme:
  type: mxfp8
  inputs: mxfp8
