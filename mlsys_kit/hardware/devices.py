"""What this machine has. Torch is imported only to ask about a GPU."""

import functools
import os
import platform
from pathlib import Path


def core_count() -> int:
    """The cores that this process may use, which in a container is fewer than the machine has."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@functools.cache
def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.processor() or platform.machine()


def describe(device: object = "cpu") -> str:
    """A torch device, or its name, in words for a figure's label."""
    if str(device).startswith("cuda"):
        import torch

        return torch.cuda.get_device_name(str(device))
    return f"{cpu_name()}, {core_count()} cores"


def default_device() -> str:
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"
