version: 1
defaults:
  output: out/{source}-{method}
  eval-samples: 8
matrix:
  source: [owner/first, owner/second]
  method: [int4, nf4]
jobs:
  - source: owner/first
    format: gguf
    gguf_type: Q4_K_M
    output: out/for-ollama
  - {source: owner/second, max-size: 100MB, skip: layers.0}
