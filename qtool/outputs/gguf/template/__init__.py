"""Writes GGUF for any architecture by following a template: a float GGUF of the same model from another tool."""
