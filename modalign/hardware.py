"""Which device and which number format to compute in."""

import os
import platform
import re
from pathlib import Path

import torch

from modalign.errors import ModalignError
from modalign.kernels import cpu_has_bfloat16

PRECISIONS = ("auto", "float32", "bfloat16")


def choose_device(name: str | torch.device = "auto") -> torch.device:
    """`auto` is this process's GPU where CUDA works, and otherwise the CPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda" and "LOCAL_RANK" in os.environ:
        name = f"cuda:{os.environ['LOCAL_RANK']}"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        reason = str(error).splitlines()[0]
        raise ModalignError(f"Cannot use the device {name!r}: {reason}. Try --device cpu.") from error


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


def describe_hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    processor = named[1] if named else platform.processor() or platform.machine()
    return f"{processor}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
