version: 2
description: 12-bit floats (e4m7) in groups, in qtool's own layout. Needs no data.
scheme:
  type: fp12
