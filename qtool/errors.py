"""Pickles of 0.1 and 0.2 look for the errors here."""

from qtool.common.errors import InputError, MachineError, QtoolError, QtoolWarning

__all__ = ["InputError", "MachineError", "QtoolError", "QtoolWarning"]
