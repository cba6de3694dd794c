"""Rounding with error compensation: GPTQ, and YAQA on top of it."""
