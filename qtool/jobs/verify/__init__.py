"""Checking and comparing finished results."""
