version: 2
description: 8-bit floats (e4m3fn) in groups. Needs no data.
scheme:
  type: fp8
