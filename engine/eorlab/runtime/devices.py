"""Device selection, deterministic mode, GPU memory and thread counts for PyTorch."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.utils import deterministic

from eorlab.errors import EorlabError
from eorlab.runtime.allocator import allow_retuning
from eorlab.runtime.memory import convert_allocation_errors, require_memory

CPU = torch.device("cpu")
# Deterministic mode is process-wide, so a lock serialises the threads that use it.
_DETERMINISM_LOCK = threading.RLock()
_DETERMINISTIC: Any = deterministic  # its options are properties, which have no type hints
# The CUDA runtime, cuBLAS, cuDNN and cuFFT allocate outside PyTorch's allocator, and fail with a plain RuntimeError.
GPU_ALLOCATION_ERROR_PATTERNS = ("CUDA error: out of memory", "_ALLOC_FAILED")


def choose_device(name: str) -> torch.device:
    """Return the device `name`, if it is available. "auto" selects the first usable CUDA device, or else the CPU."""
    if name == "cpu":
        return CPU
    gpu_names = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if name == "auto":
        return next((torch.device(device_name) for device_name in gpu_names if _can_compute(device_name)), CPU)
    available_names = ["cpu", *(["cuda", *gpu_names] if gpu_names else [])]
    if name not in available_names:
        raise EorlabError(f"This machine has no device {name!r}. Choose one of auto, {', '.join(available_names)}.")
    if not _can_compute(name):
        raise EorlabError(
            f"The installed PyTorch cannot compute on {name}, which may be too old for it. Use `device='cpu'`."
        )
    return torch.device(name)


@cache
def _can_compute(device_name: str) -> bool:
    """Test `device_name` with one kernel. PyTorch also lists GPUs for which its build has no kernels."""
    try:
        return bool(torch.ones(2, device=device_name).sum())
    except RuntimeError, AssertionError:
        return False


def has_fast_bfloat16(device: torch.device) -> bool:
    """Return whether `device` supports bfloat16 arithmetic in hardware."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    features = torch.cpu.get_capabilities()
    return device.type == "cpu" and bool(features.get("avx512_bf16") or features.get("amx_bf16"))


def get_free_gpu_memory(device: torch.device) -> int:
    """Return the free bytes on `device`, including the unused blocks in PyTorch's caching allocator."""
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached_bytes


def check_gpu_memory(needed_bytes: float, description: str, hint: str, device: torch.device) -> None:
    """Raise `EorlabError` if `device` is a GPU with less than `needed_bytes` free."""
    if device.type == "cuda":
        message = f"{hint}, or use `device='cpu'`."
        require_memory(needed_bytes, f"{description} on {device}", message, get_free_gpu_memory(device))


def upload_array(values: np.ndarray, device: torch.device) -> torch.Tensor:
    """Copy `values` to `device` without synchronising with its queued work."""
    return torch.from_numpy(values).to(device, non_blocking=True)


@contextmanager
def use_torch_threads(thread_count: int, device: torch.device = CPU) -> Iterator[None]:
    """Run deterministically on `device` with `thread_count` CPU threads and gradients enabled.

    Freed memory is cached, so call `allocator.release_memory` after the last use.
    """
    allow_retuning()
    previous_thread_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        with torch.enable_grad(), use_device(device):
            yield
    finally:
        torch.set_num_threads(previous_thread_count)


@contextmanager
def use_device(device: torch.device) -> Iterator[None]:
    """Enable deterministic mode if `device` is a GPU, and raise `EorlabError` if an allocation fails."""
    try:
        with convert_allocation_errors(), _use_deterministic_algorithms() if device.type == "cuda" else nullcontext():
            yield
    except RuntimeError as error:
        matches = any(pattern in str(error) for pattern in GPU_ALLOCATION_ERROR_PATTERNS)
        if not (matches or isinstance(error, torch.OutOfMemoryError)):
            raise
        raise EorlabError(
            "The GPU ran out of memory. Crop or downsample the lightcone, free GPU memory, or use `device='cpu'`."
        ) from None


@contextmanager
def _use_deterministic_algorithms() -> Iterator[None]:
    """Enable deterministic algorithms. CUDA scatter operations otherwise accumulate in arbitrary order."""
    with _DETERMINISM_LOCK:
        was_enabled = torch.are_deterministic_algorithms_enabled()
        was_warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
        was_filling = _DETERMINISTIC.fill_uninitialized_memory
        torch.use_deterministic_algorithms(True)
        _DETERMINISTIC.fill_uninitialized_memory = False  # which would launch a kernel for every allocation
        try:
            yield
        finally:
            _DETERMINISTIC.fill_uninitialized_memory = was_filling
            torch.use_deterministic_algorithms(was_enabled, warn_only=was_warn_only)
