version: 1
defaults:
  output: out/{source}-{method}
  calib: self
matrix:
  source: [owner/first]
  method: [w8a8, nvfp4]
jobs:
  - {source: owner/first, method: fp8-dynamic, kv-cache: fp8, tensor-parallel: 2}
  - {source: owner/first, gguf-type: "Q3_K_M,Q8_0", output: out/set, include: "docs/*"}
  - {source: owner/first, adapter: owner/lora, method: best, format: mlx, time-limit: 1h30m, processes: 2}
