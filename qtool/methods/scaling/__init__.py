"""Scales for channels and for inputs, chosen before any weight is rounded."""
