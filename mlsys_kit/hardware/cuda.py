"""Compile, load and launch CUDA C. Compiling needs no GPU and no driver."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any, Literal

import torch


class CudaError(RuntimeError):
    """A driver call or a compilation failed."""


def check(result: tuple[Any, ...]) -> Any:
    """Unwrap the (status, *values) that every cuda-bindings call returns."""
    status, *values = result
    if int(status) != 0:
        raise CudaError(status.name)
    return values[0] if len(values) == 1 else values


@functools.cache
def nvrtc_version() -> tuple[int, int] | None:
    """None where NVRTC is not installed, as on macOS or beside a CPU build of torch."""
    try:
        from cuda.bindings import nvrtc

        major, minor = check(nvrtc.nvrtcVersion())
    except (ImportError, RuntimeError):
        return None
    return major, minor


def architecture(device: torch.device) -> str:
    major, minor = torch.cuda.get_device_capability(device)
    return f"sm_{major}{minor}"


def compile_source(
    source: str, arch: str, *flags: str, output: Literal["cubin", "ptx"] = "cubin", name: str = "kernel.cu"
) -> bytes:
    from cuda.bindings import nvrtc

    program = check(nvrtc.nvrtcCreateProgram(source.encode(), name.encode(), 0, [], []))

    def fetch(what: str) -> bytes:
        content = b" " * check(getattr(nvrtc, f"nvrtcGet{what}Size")(program))
        check(getattr(nvrtc, f"nvrtcGet{what}")(program, content))
        return content

    try:
        options = [flag.encode() for flag in (f"-arch={arch}", *flags)]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if int(status) != 0:
            raise CudaError(fetch("ProgramLog").rstrip(b"\0").decode(errors="replace"))
        return fetch("CUBIN") if output == "cubin" else fetch("PTX").rstrip(b"\0")
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class Function:
    """One kernel of a cubin or of PTX, loaded on a device until this object goes."""

    def __init__(self, image: bytes, name: str, device: torch.device) -> None:
        from cuda.bindings import driver

        self._driver, self._module, self.device = driver, None, device
        with torch.cuda.device(device):
            torch.cuda.current_stream().query()  # makes torch's context current in this thread
            self._module = check(driver.cuModuleLoadData(image + b"\0"))
        self.handle = check(driver.cuModuleGetFunction(self._module, name.encode()))

    def launch(self, grid: Sequence[int], block: Sequence[int], *arguments: Any) -> None:
        """Launch on torch's current stream. Sizes have three entries; arguments are ctypes values."""
        pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        stream = torch.cuda.current_stream(self.device).cuda_stream
        address = ctypes.addressof(pointers)
        check(self._driver.cuLaunchKernel(self.handle, *grid, *block, 0, stream, address, 0))

    def __del__(self) -> None:
        if self._module is not None:
            self._driver.cuModuleUnload(self._module)
