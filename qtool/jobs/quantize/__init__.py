"""Quantizes a checkpoint. `run.py` shows the order of the steps."""
