"""All that touches Triton itself. Writing a kernel's text needs neither Triton nor a card."""

import functools
import hashlib
import linecache
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from mlsys_kit.hardware.descriptions import Device

_POINTERS = {torch.float16: "*fp16", torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.float64: "*fp64"}
_POINTERS |= {torch.int32: "*i32", torch.int64: "*i64"}


class DoesNotFit(RuntimeError):
    """A compiled kernel needs more shared memory than the card has."""


@dataclass(frozen=True)
class Function:
    name: str
    parameters: dict[str, torch.dtype]
    definitions: str
    block_count: int
    warps: int
    stages: int
    declarations = (
        "import triton",
        "import triton.language as tl",
        "from triton.language.extra import libdevice",
    )

    @property
    def source(self) -> str:
        return "\n".join([*self.declarations, self.definitions])

    def load(self) -> Any:
        """The `triton.jit` function. Triton reads a kernel's text back, so `linecache` is given it."""
        path = f"<schedule {hashlib.sha256(self.source.encode()).hexdigest()[:16]}>"
        linecache.cache[path] = (len(self.source), None, self.source.splitlines(keepends=True), path)
        module: dict[str, Any] = {"__name__": "generated"}
        exec(
            compile(self.source, path, "exec"), module
        )  # our own text: the user's reaches it only as a comment
        return module[self.name]

    def compile(self, arch: str) -> Any:
        """Triton's compiled kernel for pointers aligned to 16 bytes. This needs no card."""
        import triton
        from triton.backends.compiler import GPUTarget

        kernel = self.load()
        signature = dict(zip(kernel.arg_names, map(_POINTERS.get, self.parameters.values()), strict=True))
        aligned = {(number,): [["tt.divisibility", 16]] for number in range(len(signature))}
        source = triton.compiler.ASTSource(kernel, signature, attrs=aligned)
        options = {"num_warps": self.warps, "num_stages": self.stages}
        return triton.compile(source, GPUTarget("cuda", int(arch[3:]), 32), options)

    def build(self, device: Device) -> Callable[..., None]:
        compiled, grid = self.compile(device.arch), (self.block_count, 1, 1)
        if compiled.metadata.shared > device.l1_bytes:
            raise DoesNotFit(
                f"It needs {compiled.metadata.shared} bytes of shared memory, of {device.l1_bytes}."
            )
        direct, general = functools.cache(lambda: compiled[grid]), self.load()[grid]

        def run(*tensors: torch.Tensor) -> None:
            with torch.cuda.device(tensors[-1].device):
                if any(tensor.data_ptr() % 16 for tensor in tensors):  # such as x[1:]
                    general(*tensors, num_warps=self.warps, num_stages=self.stages)
                else:
                    direct()(*tensors)  # skips the dispatch on arguments, which outlasts a small kernel

        return run
