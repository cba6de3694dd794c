"""Utilities that every package may use: errors, devices, progress and registries."""
