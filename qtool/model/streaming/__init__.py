"""Runs a model with one block in memory."""
