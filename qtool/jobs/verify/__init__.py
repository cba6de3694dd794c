"""Verifies and compares finished results."""
