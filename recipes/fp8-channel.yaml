version: 2
description: fp8 with a scale for each output channel, for vLLM. Needs no data.
scheme:
  type: fp8
  granularity: channel
