"""Chooses a job's device and calibration dtype, and manages threads, determinism and memory."""

import ctypes
import math
import os
import platform
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

import psutil
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from qtool.common.errors import InputError, MachineError
from qtool.common.validation import device_name

_LARGE_BYTES = 64 << 20


def resolve_device(name: str | torch.device) -> torch.device:
    """Turns a name such as "auto" or "cuda:1" into a torch device. A missing one is an error, never a fallback."""
    wanted = device_name(name)
    if wanted == "auto":
        wanted = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    device = torch.device(wanted)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise MachineError(
            f"Device '{name}' is not available: torch {torch.__version__} sees {torch.cuda.device_count()} CUDA "
            "devices. Use --device cpu, or check the driver and the torch build."
        )
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise MachineError("Device 'mps' is not available: it needs Apple silicon. Use --device cpu.")
    return device


def devices_from(first: torch.device, count: int) -> list[torch.device]:
    """Returns a device for each process of a job: consecutive GPUs from `first` on, or the CPU for all."""
    if first.type == "mps" and count > 1:
        raise InputError("--processes needs CUDA GPUs or the CPU. Drop it, or use --device cpu.")
    if first.type != "cuda":
        return [first] * count
    start = first.index or 0
    if (found := torch.cuda.device_count() - start) < count:
        raise MachineError(f"--processes {count} needs as many GPUs from {first} on, and there are {found}. Lower it.")
    return [torch.device("cuda", index) for index in range(start, start + count)]


def calibration_dtype(device: torch.device) -> torch.dtype:
    """Returns bf16 if the hardware multiplies it natively, else fp32. No timing is involved, so runs repeat."""
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        flags = torch.cpu.get_capabilities()
        native = device.type == "cpu" and any(flags.get(flag) for flag in ("avx512_bf16", "amx_bf16"))
    return torch.bfloat16 if native else torch.float32


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def to_host(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Moves tensors to the CPU in a single transfer, since each transfer synchronizes with the device."""
    remote = [tensor for tensor in tensors if not tensor.is_cpu]
    if len(remote) < 2:
        return [tensor.cpu() for tensor in tensors]
    joined = torch.cat([tensor.detach().contiguous().view(-1).view(torch.uint8) for tensor in remote]).cpu()
    parts = iter(joined.split([tensor.nbytes for tensor in remote]))
    return [each if each.is_cpu else next(parts).clone().view(each.dtype).view(each.shape) for each in tensors]


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copies a CPU tensor to a device. Only CUDA does so asynchronously: MPS could read it after it is freed."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def takes_pinned_memory(device: torch.device) -> bool:
    """True if a copy to the device is faster, and asynchronous, from pinned (page-locked) memory."""
    return device.type == "cuda"


def pinned(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Returns a copy of a CPU tensor in pinned memory, for a CUDA device."""
    with torch.cuda.device(device):  # a new thread would otherwise create a context on the first GPU
        return tensor.pin_memory()


def return_freed_memory(wanted_bytes: float = math.inf) -> None:
    """Calls malloc_trim before a large allocation, which glibc maps afresh however much its heap has free."""
    if wanted_bytes >= _LARGE_BYTES and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def repeatable(device: torch.device) -> Iterator[None]:
    """Turns on deterministic CUDA kernels, so that a resumed run writes the same bytes."""
    if device.type != "cuda" or torch.are_deterministic_algorithms_enabled():
        yield
        return
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    # A model may use an operation that has no such kernel, and is then better quantized than refused.
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def repeatable_gradients() -> AbstractContextManager[object]:
    """Selects unfused attention in deterministic mode, as CUDA's fused backward pass stays nondeterministic."""
    is_asked = torch.cuda.is_initialized() and torch.is_deterministic_algorithms_warn_only_enabled()
    return sdpa_kernel(SDPBackend.MATH) if is_asked else nullcontext()


def device_bytes(device: torch.device) -> int | None:
    """Returns the GPU memory that other programs have left free, or None for a device that uses system RAM."""
    if device.type != "cuda":
        return None
    free, _total = torch.cuda.mem_get_info(device)
    return free + torch.cuda.memory_reserved(device)


def machine_bytes() -> int:
    """Returns the size of system RAM, or the container's memory limit if that is lower."""
    with suppress(OSError, ValueError):
        return min(int(Path("/sys/fs/cgroup/memory.max").read_text()), psutil.virtual_memory().total)
    return psutil.virtual_memory().total
