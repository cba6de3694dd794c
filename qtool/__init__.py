"""qtool's public names. Everything else in the package is private. Each is imported on first use, torch with it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from qtool.errors import InputError, MachineError, QtoolError
from qtool.version import VERSION as __version__

if TYPE_CHECKING:
    from qtool.jobs.load import load
    from qtool.jobs.quantize import quantize
    from qtool.jobs.verify import verify
    from qtool.report import Report, Verdict

__all__ = ["InputError", "MachineError", "QtoolError", "Report", "Verdict", "__version__", "load", "quantize", "verify"]

_HOMES = {
    "Report": "report",
    "Verdict": "report",
    "load": "jobs.load",
    "quantize": "jobs.quantize",
    "verify": "jobs.verify",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'qtool' has no attribute '{name}'")
    return getattr(import_module(f"qtool.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
