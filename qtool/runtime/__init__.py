"""Modules that compute from packed weights."""
