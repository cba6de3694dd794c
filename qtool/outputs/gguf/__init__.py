"""GGUF, for llama.cpp and Ollama. Their names, their order of rows and their tokenizers stay in this package."""
