"""The only step that differs between a CPU and a GPU: compile PTX, fill its holes, launch it and time it."""

import struct
import time
from collections.abc import Callable, Mapping
from typing import Protocol

import llvmlite
import torch

from mlsys_kit.binopt import grid, ptx
from mlsys_kit.binopt.cubin import Cubin, Unpatchable
from mlsys_kit.binopt.holes import PREFIX
from mlsys_kit.binopt.lower import lower
from mlsys_kit.binopt.ptx import KernelError
from mlsys_kit.binopt.signature import HEADER
from mlsys_kit.binopt.source import Program
from mlsys_kit.hardware import cuda, llvm, threads

Run = Callable[[tuple[int, ...], bytes], None]
"""Launches loaded code, given the sizes of `signature.HEADER` and the packed launch."""
Loader = Callable[[Mapping[str, int]], Run]
"""Fills a compiled kernel's holes with these values and loads it. No compiler runs."""
Reading = Callable[[], float | None]
"""The seconds that a launch took, or None while it is still running."""


class Target(Protocol):
    device: torch.device
    identity: str  # everything besides the PTX that compiled code depends on

    def compile(self, program: Program, module: ptx.Module) -> bytes: ...

    def loader(self, module: ptx.Module, code: bytes) -> Loader: ...

    def can_time(self) -> bool: ...

    def timed(self, run: Run, sizes: tuple[int, ...], packed: bytes) -> Reading: ...


def target_for(device: torch.device) -> Target:
    if device.type not in ("cpu", "cuda"):
        raise KernelError(f"Kernels run on CPU and CUDA tensors, not on {device}.")
    return Cpu() if device.type == "cpu" else Gpu(device, cuda.architecture(device))


class Cpu:
    def __init__(self) -> None:
        self.device = torch.device("cpu")
        self.identity = f"{llvm.host()} {llvmlite.__version__}"

    def compile(self, program: Program, module: ptx.Module) -> bytes:
        try:
            return llvm.compile_object(lower(program, module), speed_level=3)
        except RuntimeError as error:
            raise KernelError(f"The PTX of {program.name} is not valid: {error}") from None

    def loader(self, module: ptx.Module, code: bytes) -> Loader:
        def load(holes: Mapping[str, int]) -> Run:
            library = llvm.load_object(code, ["work"], grid.symbols(module, holes))
            return lambda sizes, packed: threads.parallel_for(
                library["work"], sizes[0] * sizes[1] * sizes[2], packed
            )

        return load

    def can_time(self) -> bool:
        return True

    def timed(self, run: Run, sizes: tuple[int, ...], packed: bytes) -> Reading:
        start_s = time.perf_counter()
        run(sizes, packed)
        time_s = time.perf_counter() - start_s
        return lambda: time_s


# Every template carries this kernel, which shows what the GPU really finds in a hole.
_WITNESS = f"""
.visible .entry binopt_witness(.param .u64 out) {{
  .reg .b64 %out, %hole;
  ld.param.u64 %out, [out];
  mov.u64 %hole, {PREFIX}0;
  st.u32 [%out], %hole;
  ret;
}}"""
_WITNESSED = 0x5EEDFACE

_captured: set[cuda.Function] = set()  # a CUDA graph may replay these at any time, so they are never unloaded


class Gpu:
    """Compiling and patching need no card; `device` is first used to load."""

    def __init__(self, device: torch.device, arch: str) -> None:
        self.device, self.arch = device, arch
        self.identity = f"{arch} {cuda.assembler_version()}"

    def compile(self, program: Program, module: ptx.Module) -> bytes:
        try:
            return cuda.assemble(str(module) + _WITNESS * bool(module.holes), self.arch)
        except cuda.CudaError as error:
            raise KernelError(f"{program.name} does not assemble for {self.arch}:\n{error}") from None

    def loader(self, module: ptx.Module, code: bytes) -> Loader:
        template = Cubin.of(code) if module.holes else Cubin(code, ())
        if module.holes:
            self._check_that_patches_hold(template.patched(dict.fromkeys(module.holes, _WITNESSED)))

        def load(holes: Mapping[str, int]) -> Run:
            function = cuda.Function(template.patched(holes), module.kernel.name, self.device)

            def run(sizes: tuple[int, ...], packed: bytes) -> None:
                if torch.cuda.is_current_stream_capturing():
                    _captured.add(function)
                function.launch_packed(sizes, packed[HEADER.size :])

            return run

        return load

    def _check_that_patches_hold(self, image: bytes) -> None:
        """From sm_100, a cubin has a second form from which a driver may remake the code, unpatched."""
        try:
            seen = self._witness(cuda.Function(image, "binopt_witness", self.device))
        except cuda.CudaError as error:
            raise Unpatchable(f"the driver refused a patched cubin ({error})") from None
        if seen != _WITNESSED:
            raise Unpatchable("the driver did not run the patched code")

    def _witness(self, function: cuda.Function) -> int:
        with torch.cuda.stream(torch.cuda.Stream(self.device)):
            seen = torch.zeros(1, dtype=torch.int32, device=self.device)
            function.launch_packed((1, 1, 1, 1, 1, 1, 0), struct.pack("=Q", seen.data_ptr()))
            return int(seen.item())

    def can_time(self) -> bool:
        return not torch.cuda.is_current_stream_capturing()

    def timed(self, run: Run, sizes: tuple[int, ...], packed: bytes) -> Reading:
        stream = torch.cuda.current_stream(self.device)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record(stream)
        run(sizes, packed)
        end.record(stream)
        return lambda: start.elapsed_time(end) / 1e3 if end.query() else None
