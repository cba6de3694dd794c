version: 2
description: 4-bit integers in groups, with a range search. Needs no data.
scheme:
  type: int4
