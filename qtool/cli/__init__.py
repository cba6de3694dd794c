"""The commands, and everything that the terminal shows. Nothing below this package prints or exits."""

from qtool.cli.commands import app, main, run

__all__ = ["app", "main", "run"]
