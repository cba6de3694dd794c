"""Pickles of 0.1 and 0.2 look for the report's classes here."""

from qtool.schema.report import (
    Bin,
    Check,
    Choice,
    ErrorEntry,
    Evaluation,
    Passage,
    Report,
    Run,
    TensorEntry,
    TextEntry,
    Verdict,
)

__all__ = [
    "Bin",
    "Check",
    "Choice",
    "ErrorEntry",
    "Evaluation",
    "Passage",
    "Report",
    "Run",
    "TensorEntry",
    "TextEntry",
    "Verdict",
]
