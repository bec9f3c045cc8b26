"""What a cost model needs to know of a device: detected here, or a preset for a card that is elsewhere."""

import functools
from dataclasses import dataclass, replace

import torch

from mlsys_kit.hardware import cuda, devices


@dataclass(frozen=True)
class Device:
    """A unit is a CPU core or a GPU multiprocessor. Sizes and rates are one unit's, unless they say so."""

    name: str
    arch: str  # "cpu", or a CUDA architecture such as "sm_80"
    units: int
    clock_hz: float
    lanes: int  # float32 multiply-adds in a cycle
    vector_bytes: int  # the widest load of one thread
    registers: int  # vector registers of a core; 32-bit registers of a multiprocessor
    l1_bytes: int  # on a GPU, the shared memory that one block may have
    l2_bytes: int  # on a GPU, the whole card's
    memory_bytes_per_s: float  # the whole device's
    float64_lanes: int
    tensor_lanes: int = 0  # float16 multiply-adds in a cycle, on tensor cores
    warps: int = 0  # that can be resident at once

    @property
    def is_gpu(self) -> bool:
        return self.arch != "cpu"


def _card(
    name: str, arch: int, units: int, mhz: int, shared_kib: int, l2_mib: float, gb_per_s: float, tensor: int
) -> Device:
    """Lanes and warps follow from the architecture, as tabled in the CUDA programming guide."""
    data_centre = arch in (70, 80, 90, 100)
    lanes = 64 if arch <= 80 else 128
    return Device(
        name,
        f"sm_{arch}",
        units,
        mhz * 1e6,
        lanes,
        vector_bytes=16,
        registers=65536,
        l1_bytes=shared_kib * 1024,
        l2_bytes=int(l2_mib * 2**20),
        memory_bytes_per_s=gb_per_s * 1e9,
        float64_lanes=lanes // 2 if data_centre else 2,
        tensor_lanes=tensor,
        warps=64 if data_centre else 32 if arch == 75 else 48,
    )


GPUS = {
    card.name: card
    for card in (
        _card("T4", 75, 40, 1590, 64, 4, 320, 512),
        _card("A100", 80, 108, 1410, 163, 40, 1555, 1024),
        _card("RTX 3090", 86, 82, 1695, 99, 6, 936, 256),
        _card("RTX 4090", 89, 128, 2520, 99, 72, 1008, 256),
        _card("H100", 90, 132, 1980, 227, 50, 3350, 2048),
    )
}


def description(device: Device | torch.device | str = "cpu") -> Device:
    """The description of a torch device that is here, or the preset of that name in `GPUS`."""
    if isinstance(device, Device):
        return device
    if str(device) in GPUS:
        return GPUS[str(device)]
    if str(device) == "cpu":
        return _host(torch.get_num_threads())
    if str(device).startswith("cuda"):
        return _installed_card(torch.device(device))
    raise ValueError(f"There is no description of {str(device)!r}. There are: cpu, cuda, {', '.join(GPUS)}")


@functools.cache
def _host(thread_count: int) -> Device:
    """Clock and bandwidth are nominal: they scale a prediction, and hardly change a ranking."""
    has = torch.cpu.get_capabilities()
    vector_bytes = 64 if has.get("avx512_f") else 32 if has.get("avx") else 16
    pipes = 4 if has.get("neon") else 2
    return Device(
        devices.cpu_name(),
        "cpu",
        thread_count,
        clock_hz=3e9,
        lanes=pipes * vector_bytes // 4,
        vector_bytes=vector_bytes,
        registers=32 if has.get("avx512_f") or has.get("neon") else 16,
        l1_bytes=has.get("l1d_cache_size") or 32 * 1024,
        l2_bytes=min(has.get("l2_cache_size") or 512 * 1024, 2 * 2**20),  # larger ones are shared by cores
        memory_bytes_per_s=45e9 * min(thread_count, 4),
        float64_lanes=pipes * vector_bytes // 8,
    )


def _installed_card(device: torch.device) -> Device:
    """Rates come from the preset of the nearest architecture, and sizes from the card."""
    card, arch = torch.cuda.get_device_properties(device), cuda.architecture(device)
    nearest = min(GPUS.values(), key=lambda preset: abs(int(preset.arch[3:]) - int(arch[3:])))
    return replace(
        nearest,
        name=card.name,
        arch=arch,
        units=card.multi_processor_count,
        l1_bytes=card.shared_memory_per_block_optin,  # type: ignore[attr-defined]
        l2_bytes=card.L2_cache_size,
        memory_bytes_per_s=nearest.memory_bytes_per_s * card.multi_processor_count / nearest.units,
        warps=card.max_threads_per_multi_processor // 32,
    )
