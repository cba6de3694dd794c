"""Checks that a GGUF file's metadata describes a given float model. Templates and `verify` share them."""
