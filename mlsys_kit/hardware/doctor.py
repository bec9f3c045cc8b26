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


def capabilities() -> list[Capability]:
    def need(present: object, remedy: str) -> tuple[str, ...]:
        return () if present else (remedy,)

    def installed(module: str) -> bool:
        return importlib.util.find_spec(module) is not None

    card = need(torch.cuda.is_available(), "an NVIDIA GPU with its driver, and a CUDA build of torch")
    nvrtc = need(cuda.nvrtc_version(), "NVRTC, which comes with torch's CUDA build")
    triton = need(installed("triton"), "Triton, which comes with torch's CUDA build on Linux")
    compiler = need(any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))), "a C compiler for Triton")
    return [
        Capability(
            "labs in JupyterLab", need(installed("jupyterlab"), 'the lab extra: pip install ".[lab]"')
        ),
        Capability("controlflow: token executor and generated code on the CPU", ()),
        Capability("controlflow: loops as CUDA graphs", card + nvrtc),
        Capability("controlflow: CUDA graph bodies fused by Inductor", card + triton + compiler),
    ]
