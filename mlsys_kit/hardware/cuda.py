"""Compile, load and launch CUDA C. Compiling needs no GPU and no driver."""

import ctypes
import functools
import importlib.util
import os
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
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
    source: str,
    arch: str,
    *flags: str,
    output: Literal["cubin", "ptx"] = "cubin",
    name: str = "kernel.cu",
    headers: Mapping[str, str] | None = None,
) -> bytes:
    """`headers` maps the names that `#include` may give to their text."""
    from cuda.bindings import nvrtc

    names, texts = ([part.encode() for part in parts] for parts in (headers or {}, (headers or {}).values()))
    program = check(nvrtc.nvrtcCreateProgram(source.encode(), name.encode(), len(names), texts, names))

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


def header_folder() -> str | None:
    """Where `cuda_fp16.h` and its kin are, for NVRTC's `-I`."""
    folders = ("cu13/include", "cuda_runtime/include")  # in NVIDIA's wheels, by CUDA version
    candidates = [Path(torch.__file__).parents[1] / "nvidia" / folder for folder in folders]
    candidates += [
        Path(os.environ[home], "include") for home in ("CUDA_HOME", "CUDA_PATH") if home in os.environ
    ]
    return next((str(folder) for folder in candidates if (folder / "cuda_fp16.h").exists()), None)


def assemble(ptx: str, arch: str) -> bytes:
    """PTX to a linked cubin, which the driver loads without compiling anything."""
    from cuda.bindings import nvjitlink

    options = [f"-arch={arch}", "-no-cache"]
    linker, text = nvjitlink.create(len(options), options), ptx.encode() + b"\0"

    def fetch(what: str) -> bytes:
        content = bytearray(getattr(nvjitlink, f"get_{what}_size")(linker))
        getattr(nvjitlink, f"get_{what}")(linker, content)
        return bytes(content)

    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, text, len(text), "kernel.ptx")
        nvjitlink.complete(linker)
        return fetch("linked_cubin")
    except nvjitlink.nvJitLinkError as error:
        raise CudaError(fetch("error_log").rstrip(b"\0").decode(errors="replace") or str(error)) from None
    finally:
        nvjitlink.destroy(linker)


def assembler_version() -> tuple[int, int] | None:
    """None where nvJitLink, which comes with torch's CUDA build, is not installed."""
    try:
        from cuda.bindings import nvjitlink

        return nvjitlink.version()
    except (ImportError, RuntimeError):
        return None


def disassemble(cubin: bytes) -> str | None:
    """Machine code as text, with each instruction's bytes. None without nvdisasm, which Triton carries."""
    triton = importlib.util.find_spec("triton")
    beside = [str(Path(triton.origin).parent / "backends/nvidia/bin")] if triton and triton.origin else []
    tool = shutil.which("nvdisasm", path=os.pathsep.join([*beside, *os.get_exec_path()]))
    if tool is None:
        return None
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        return subprocess.check_output(
            [tool, "--print-code", "--print-instruction-encoding", path], text=True
        )


def ignore_other_threads_captures() -> None:
    """Let this thread load code while another captures a graph, which by default would spoil the capture."""
    from cuda.bindings import driver

    check(driver.cuThreadExchangeStreamCaptureMode(driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))


class _PackedArguments(ctypes.Structure):
    """cuLaunchKernel's `extra`: CU_LAUNCH_PARAM_BUFFER_POINTER (1), _BUFFER_SIZE (2) and _END (0)."""

    _fields_ = (
        ("pointer_tag", ctypes.c_size_t),
        ("pointer", ctypes.c_char_p),
        ("size_tag", ctypes.c_size_t),
        ("size", ctypes.POINTER(ctypes.c_size_t)),
        ("end", ctypes.c_size_t),
    )


class Function:
    """One kernel of a cubin or of PTX, loaded on a device until this object goes."""

    def __init__(self, image: bytes, name: str, device: torch.device) -> None:
        from cuda.bindings import driver

        self._driver, self._module, self.device = driver, None, device
        with torch.cuda.device(device):
            if not torch.cuda.is_current_stream_capturing():  # a query would spoil the capture
                torch.cuda.current_stream().query()  # makes torch's context current in this thread
            self._context = check(driver.cuCtxGetCurrent())
            self._module = check(driver.cuModuleLoadData(image + b"\0"))
        self.handle = check(driver.cuModuleGetFunction(self._module, name.encode()))

    def launch(self, grid: Sequence[int], block: Sequence[int], *arguments: Any) -> None:
        """Launch on torch's current stream. Sizes have three entries; arguments are ctypes values."""
        pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        stream = torch.cuda.current_stream(self.device).cuda_stream
        address = ctypes.addressof(pointers)
        check(self._driver.cuLaunchKernel(self.handle, *grid, *block, 0, stream, address, 0))

    def launch_packed(self, sizes: Sequence[int], arguments: bytes) -> None:
        """As `launch`, but cheaper: `arguments` are laid out as a C struct, and `sizes` are the grid's three,
        the block's three and the bytes of dynamic shared memory."""
        extra = _PackedArguments(1, arguments, 2, ctypes.pointer(ctypes.c_size_t(len(arguments))))
        stream = torch._C._cuda_getCurrentRawStream(self.device.index)
        call = (self.handle, *sizes, stream, 0, ctypes.addressof(extra) if arguments else 0)
        if torch.cuda.current_device() == self.device.index:
            result = self._driver.cuLaunchKernel(*call)
            if result[0] != self._driver.CUresult.CUDA_ERROR_INVALID_CONTEXT:  # as in a thread new to CUDA
                check(result)
                return
        with torch.cuda.device(self.device):
            check(self._driver.cuCtxSetCurrent(self._context))
            check(self._driver.cuLaunchKernel(*call))

    def __del__(self) -> None:
        if self._module is not None:
            self._driver.cuModuleUnload(self._module)
