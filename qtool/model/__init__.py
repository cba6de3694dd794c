"""Describes models without their weights, and runs them one block at a time."""
