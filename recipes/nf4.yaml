version: 2
description: 4-bit normal floats, equal to bitsandbytes' own. Needs no data.
scheme:
  type: nf4
