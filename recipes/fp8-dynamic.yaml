version: 2
description: fp8 weights by channel and fp8 inputs by token, for vLLM. Needs no data.
scheme:
  type: fp8
  granularity: channel
  inputs: fp8-token
