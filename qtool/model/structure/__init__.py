"""Describes a model's structure from its config and its tensors' headers, without reading weights."""
