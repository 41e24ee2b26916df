"""Which device and which number format to compute in."""

import os
import platform
import re
from functools import cache
from pathlib import Path
from typing import Any

import torch

from modalign.errors import BadArgument, ModalignError
from modalign.kernels import cpu_has_bfloat16
from modalign.progress import note

PRECISIONS = ("auto", "float32", "bfloat16")


def choose_device(name: str | torch.device = "auto") -> torch.device:
    """`auto` is this process's GPU if a computation succeeds on it, and otherwise the CPU."""
    if name == "auto":
        try:
            return choose_device("cuda" if torch.cuda.is_available() else "cpu")
        except ModalignError as error:  # A card may be visible, and too old or too new for this torch.
            note(f"Using the CPU. {error}")
            return torch.device("cpu")
    if name == "cuda" and "LOCAL_RANK" in os.environ:
        name = f"cuda:{os.environ['LOCAL_RANK']}"
    try:
        probe = torch.ones(2, 2, device=name)
        (probe @ probe).sum().item()
    except (RuntimeError, AssertionError) as error:
        raise BadArgument(
            "device", f"{name} cannot be used ({str(error).splitlines()[0]}). Try cpu"
        ) from error
    return probe.device


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    """`auto` is bfloat16 only where the hardware has instructions for it: emulated, it is far slower."""
    if precision not in PRECISIONS:
        raise ModalignError(f"Unknown precision {precision!r}. Choose from: {', '.join(PRECISIONS)}.")
    if precision == "auto":
        return torch.bfloat16 if _has_native_bfloat16(device) else torch.float32
    return getattr(torch, precision)


def _has_native_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and cpu_has_bfloat16()


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Mixed precision for modules that keep float32 weights; float32 turns it off."""
    return torch.autocast(device.type, dtype=torch.bfloat16, enabled=dtype == torch.bfloat16)


def upload(values: Any, device: torch.device) -> torch.Tensor:
    """A list, an array or a CPU tensor, on `device`. A plain copy would wait for all of a GPU's queue."""
    tensor = values if isinstance(values, torch.Tensor) else torch.as_tensor(values)
    pinned = tensor.contiguous().pin_memory() if device.type == "cuda" and tensor.is_cpu else tensor
    return pinned.to(device, non_blocking=tensor.is_cpu)


@cache
def reuse_freed_memory() -> None:
    """Have glibc keep a layer's freed activations for the next, in place of faulting new pages in.

    It keeps twice the size of the largest block under 32 MiB that was ever freed (see mallopt(3)).
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")


def memory_in_use(device: torch.device) -> int:
    """Bytes: the most that tensors have taken on a GPU, or else what this process holds."""
    import psutil

    return (
        torch.cuda.max_memory_allocated(device)
        if device.type == "cuda"
        else psutil.Process().memory_info().rss
    )


def describe_hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    processor = named[1] if named else platform.processor() or platform.machine()
    return f"{processor}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
