"""Which paths this machine can run, and what would enable the rest."""

import importlib.util
import os
import platform
import shutil
import sys
from dataclasses import dataclass

import torch

from mlsys_kit.hardware import cuda
from mlsys_kit.hardware.devices import core_count, describe


@dataclass(frozen=True)
class Capability:
    part: str
    name: str
    missing: tuple[str, ...] = ()  # what to get; empty when the path runs here


def missing_for_triton() -> tuple[str, ...]:
    triton = _need(_installed("triton"), "Triton, which comes with torch's CUDA build on Linux")
    compilers = (os.environ.get("CC", "gcc"), "clang")
    return triton + _need(any(map(shutil.which, compilers)), "a C compiler for Triton")


def capabilities() -> list[Capability]:
    card = _need(torch.cuda.is_available(), "an NVIDIA GPU, its driver and a CUDA build of torch")
    cores = _need(core_count() > 1, "a second core")
    llvm = _need(_installed("llvmlite"), "llvmlite: pip install llvmlite")
    gloo = _need(
        torch.distributed.is_available() and torch.distributed.is_gloo_available(),
        "a build of torch with torch.distributed",
    )
    nvrtc = _need(cuda.nvrtc_version(), "NVRTC, which comes with torch's CUDA build")
    linker = _need(cuda.assembler_version(), "nvJitLink, which comes with torch's CUDA build")
    cupti = _need(_has_cupti(), "CUPTI, which comes with torch's CUDA build on Linux")
    triton = missing_for_triton()
    jupyter = _need(_installed("jupyterlab"), 'the lab extra: pip install ".[lab]"')
    numba = _need(_installed("numba"), "numba: pip install numba")
    metis = _need(_installed("pymetis"), "pymetis: pip install pymetis")
    mpi = _need(_installed("mpi4py"), 'the mpi extra: pip install ".[mpi]"')
    paths = {
        "labs": {"notebooks in JupyterLab": jupyter, "recordings for laptops": card},
        "controlflow": {
            "the token executor, and swapping": (),
            "loops as native code on the CPU": llvm,
            "loops across processes": gloo,
            "loops as CUDA graphs": card + nvrtc,
            "their bodies fused by Inductor": card + triton,
        },
        "placement": {
            "search on simulated clusters": numba + metis,
            "models spread over groups of cores": cores,
            "models spread over GPUs and streams": card,
        },
        "schedule": {
            "kernels for the CPU": llvm,
            "ranking, and Triton source, for a described GPU": (),
            "kernels for the GPU": card + triton,
        },
        "monitor": {
            "regions, ops, data loaders and imported traces": (),
            "torch.distributed": gloo,
            "MPI": mpi,
            "GPU kernels, copies and host idle": card + cupti,
        },
        "binopt": {
            "PTX and the built-in kernels, on the CPU": llvm,
            "your own CUDA C": nvrtc,
            "building and patching cubins": linker,
            "swapping kernels on the GPU": card + linker,
        },
    }
    return [Capability(part, *path) for part, named in paths.items() for path in named.items()]


def report() -> str:
    """The machine, a line for each path, and each thing that is missing, once."""
    gpus = ", ".join(describe(f"cuda:{index}") for index in range(torch.cuda.device_count())) or "no GPU"
    lines = [f"{describe()}; {gpus}; Python {platform.python_version()}; torch {torch.__version__}", ""]
    found = capabilities()
    wanted = list(dict.fromkeys(thing for capability in found for thing in capability.missing))
    for capability in found:
        numbers = ", ".join(str(wanted.index(thing) + 1) for thing in capability.missing)
        verdict, note = ("no", f" (needs {numbers})") if numbers else ("yes", "")
        lines.append(f"{verdict:5}{capability.part:13}{capability.name}{note}")
    remedies = [f"{number}. {thing}" for number, thing in enumerate(wanted, 1)]
    return "\n".join([*lines, "", *remedies]).rstrip()


def _need(present: object, remedy: str) -> tuple[str, ...]:
    return () if present else (remedy,)


def _installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def _has_cupti() -> bool:
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        return sys.platform == "linux" and bool(load_nvidia_dynamic_lib("cupti"))
    except (ImportError, OSError, RuntimeError, ValueError):
        return False
