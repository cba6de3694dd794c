"""`import qtool.packed` makes transformers' `from_pretrained` keep a compressed-tensors folder's layers packed."""

from qtool.jobs.packed_quantizer import register

register()
