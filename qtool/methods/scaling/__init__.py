"""Chooses scales for channels and for inputs, before any weight is rounded."""
