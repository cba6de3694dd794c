version: 2
description: 6-bit floats (e3m2) in groups, in qtool's own layout. Needs no data.
scheme:
  type: fp6
