"""qtool's public names. Everything else in the package is private. Each is imported on first use, torch with it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from qtool.common.errors import InputError, MachineError, QtoolError, QtoolWarning
from qtool.version import VERSION as __version__

if TYPE_CHECKING:
    from qtool.jobs.load import load
    from qtool.jobs.measure import measure
    from qtool.jobs.modules.compare_modules import Comparison, compare
    from qtool.jobs.modules.quantize_module import quantize_module
    from qtool.jobs.modules.shard_bags import shard_bags
    from qtool.jobs.quantize.run import quantize
    from qtool.jobs.verify.run import verify
    from qtool.numeric.bnb import quantize_4bit
    from qtool.numeric.tensor import QuantizedTensor, quantize_tensor
    from qtool.runtime.awq_product import awq_gemm
    from qtool.schema.report import Report, Verdict

__all__ = [
    "Comparison",
    "InputError",
    "MachineError",
    "QtoolError",
    "QtoolWarning",
    "QuantizedTensor",
    "Report",
    "Verdict",
    "__version__",
    "awq_gemm",
    "compare",
    "load",
    "measure",
    "quantize",
    "quantize_4bit",
    "quantize_module",
    "quantize_tensor",
    "shard_bags",
    "verify",
]

_HOMES = {
    "Comparison": "jobs.modules.compare_modules",
    "QuantizedTensor": "numeric.tensor",
    "Report": "schema.report",
    "Verdict": "schema.report",
    "awq_gemm": "runtime.awq_product",
    "compare": "jobs.modules.compare_modules",
    "load": "jobs.load",
    "measure": "jobs.measure",
    "quantize": "jobs.quantize.run",
    "quantize_4bit": "numeric.bnb",
    "quantize_module": "jobs.modules.quantize_module",
    "quantize_tensor": "numeric.tensor",
    "shard_bags": "jobs.modules.shard_bags",
    "verify": "jobs.verify.run",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'qtool' has no attribute '{name}'")
    return getattr(import_module(f"qtool.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
