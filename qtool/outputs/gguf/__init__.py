"""GGUF, for llama.cpp and Ollama: its types and their mix, its names, its order of rows and its tokenizers."""
