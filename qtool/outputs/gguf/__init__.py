"""Writes and reads GGUF files for llama.cpp and Ollama: ggml types and mixes, tensor names, row order, tokenizers."""
