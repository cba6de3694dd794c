"""The command line and all terminal output. No other package prints or exits."""

from qtool.cli.commands import app, main, run

__all__ = ["app", "main", "run"]
