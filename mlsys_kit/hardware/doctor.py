"""Which paths this machine can run, and what would enable the rest."""

import importlib.util
import os
import shutil
from dataclasses import dataclass

import torch

from mlsys_kit.hardware import cuda


@dataclass(frozen=True)
class Capability:
    name: str
    missing: tuple[str, ...]  # what to get; empty when the path runs here


def missing_for_triton() -> tuple[str, ...]:
    triton = _need(_installed("triton"), "Triton, which comes with torch's CUDA build on Linux")
    compilers = (os.environ.get("CC", "gcc"), "clang")
    return triton + _need(any(map(shutil.which, compilers)), "a C compiler for Triton")


def capabilities() -> list[Capability]:
    card = _need(torch.cuda.is_available(), "an NVIDIA GPU with its driver, and a CUDA build of torch")
    nvrtc = _need(cuda.nvrtc_version(), "NVRTC, which comes with torch's CUDA build")
    triton = missing_for_triton()
    return [
        Capability(
            "labs in JupyterLab", _need(_installed("jupyterlab"), 'the lab extra: pip install ".[lab]"')
        ),
        Capability("controlflow: token executor and generated code on the CPU", ()),
        Capability("controlflow: loops as CUDA graphs", card + nvrtc),
        Capability("controlflow: CUDA graph bodies fused by Inductor", card + triton),
    ]


def _need(present: object, remedy: str) -> tuple[str, ...]:
    return () if present else (remedy,)


def _installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None
