"""`Kernel`: CUDA C or PTX that launches on torch tensors, and gets faster while it runs."""

import functools
import threading
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from mlsys_kit.binopt import source as sources
from mlsys_kit.binopt.analysis import Analysis
from mlsys_kit.binopt.dispatch import Dispatcher
from mlsys_kit.binopt.ptx import KernelError
from mlsys_kit.binopt.signature import Signature, dimensions
from mlsys_kit.binopt.targets import target_for
from mlsys_kit.binopt.variants import Builder, Method, Variant, rewrite
from mlsys_kit.binopt.worker import WORKER
from mlsys_kit.hardware.devices import default_device

if TYPE_CHECKING:
    import pandas as pd


class Kernel:
    """The `__global__` function `name` of `source`, launched as `kernel[blocks, threads](*arguments)`.

    CUDA tensors run on the GPU and CPU tensors on the CPU. Unless `adaptive` is false, values that stop
    changing are built into faster variants in the background. `flags` go to NVRTC, as in `["-DTILE=4"]`.
    """

    def __init__(self, source: str, name: str, *, adaptive: bool = True, flags: Sequence[str] = ()) -> None:
        if not isinstance(source, str):
            raise TypeError(
                f"source is the kernel's text, not a {type(source).__name__}. Read the file first."
            )
        flags = tuple(flags.split() if isinstance(flags, str) else flags)
        self.program, self.adaptive, self.flags = sources.read(source, name, flags), adaptive, flags
        self.signature = Signature(self.program)
        self._dispatchers: dict[torch.device | None, Dispatcher] = {}
        self._lock = threading.Lock()

    @staticmethod
    def built_in(name: str, *, adaptive: bool = True) -> "Kernel":
        """One of im2col, col2im, direct, depthwise and max_pool. These need no NVRTC."""
        return Kernel(sources.built_in(name), name, adaptive=adaptive)

    def __getitem__(self, configuration: tuple[Any, ...]) -> Callable[..., None]:
        return functools.partial(self._launch, dimensions(configuration))

    def _launch(self, sizes: tuple[int, ...], *arguments: Any) -> None:
        device, packed = self.signature.pack(sizes, arguments)
        if sizes[0] and sizes[1] and sizes[2]:
            dispatcher = self._dispatchers.get(device) or self.dispatcher(device)
            dispatcher.launch(self.signature.key(packed), sizes, packed)

    def __call__(self, *_arguments: Any) -> None:
        raise TypeError("A launch needs its sizes: kernel[blocks, threads](*arguments).")

    def dispatcher(self, device: torch.device | str | None) -> Dispatcher:
        """The first use of a device compiles the original for it."""
        device = torch.empty(0, device=device or default_device()).device  # `cuda` becomes `cuda:0`
        with self._lock:
            if device not in self._dispatchers:
                builder = Builder(self.program, target_for(device))
                self._dispatchers[device] = Dispatcher(builder, self.signature.names, self.adaptive)
            return self._dispatchers[device]

    def wait(self) -> None:
        """Return when every variant asked for so far is built. Each still has to win its trial."""
        WORKER.wait()
        for dispatcher in list(self._dispatchers.values()):
            dispatcher.settle()

    def report(self) -> "pd.DataFrame":
        """A row for each variant. `time_us` is from its latest trial, and `speedup` is over the original."""
        dispatchers = list(self._dispatchers.items())
        return _report(
            self, [(device, v) for device, d in dispatchers for v in (d.original, *d.variants.copy())]
        )

    def specialize(
        self, values: Mapping[str, Any], method: Method = "patch", device: torch.device | str | None = None
    ) -> "SpecializedKernel":
        """Build a variant now, for scalars by name and for dimensions such as `blockDim.x`."""
        if method not in typing.get_args(Method):
            raise ValueError(f"method is one of {', '.join(typing.get_args(Method))}, not {method!r}.")
        return SpecializedKernel(self, self.signature.bits(values), method, device)

    def opportunities(self, values: Mapping[str, Any] | None = None) -> "pd.DataFrame":
        """What follows, on each source line, if `values` are determined: by default, the latest that were."""
        import pandas as pd

        if values is None:
            latest = [variant for d in self._dispatchers.values() for variant in d.variants.copy()]
            if not latest:
                raise KernelError("No value is determined yet. Launch a few times, or pass the values.")
            values = self.signature.readable(latest[-1].values)
        analysis, bits = self.analysis, self.signature.bits(values)
        found: dict[tuple[int, str], list[set[str]]] = {}
        for kind, instruction in rewrite(analysis, bits, "recompile").findings:
            if names := analysis.depends_on(instruction, kind == "division") & bits.keys():
                found.setdefault((instruction.line, kind), []).append(names)
        lines = ["", *self.program.source.split("\n")]
        rows = [
            (
                line,
                kind,
                len(each),
                ", ".join(n for n in bits if any(n in names for names in each)),
                lines[line].strip(),
            )
            for (line, kind), each in sorted(found.items())
            if line < len(lines)
        ]
        return pd.DataFrame(rows, columns=["line", "kind", "instructions", "follows_from", "source"])

    @functools.cached_property
    def analysis(self) -> Analysis:
        return Analysis(self.program)

    @property
    def ptx(self) -> str:
        return str(self.program.module)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts afresh: loaded code cannot be copied."""
        again = functools.partial(Kernel, adaptive=self.adaptive, flags=self.flags)
        return again, (self.program.source, self.program.name)

    def __repr__(self) -> str:
        return (
            f"Kernel {self.program.name}({', '.join(f'{p.type} {p.name}' for p in self.program.parameters)})"
        )


class SpecializedKernel:
    """One variant behind its guard, launched as a `Kernel` is. Other values run the original."""

    def __init__(
        self, kernel: Kernel, bits: dict[str, int], method: Method, device: torch.device | str | None
    ) -> None:
        self.kernel, self.method, self._bits = kernel, method, bits
        self._guard = [(kernel.signature.names.index(name), value) for name, value in bits.items()]
        self._variants: dict[torch.device | None, tuple[Variant, Variant]] = {}
        self._prepare(device)

    def _prepare(self, device: torch.device | str | None) -> tuple[Variant, Variant]:
        builder = self.kernel.dispatcher(device).builder
        if builder.target.device not in self._variants:
            variant = Variant(self.method, self._bits, state="active")
            builder.build(variant, self.method)
            original = Variant("original", {}, builder.original, "active")
            self._variants[builder.target.device] = original, variant
        return self._variants[builder.target.device]

    def __getitem__(self, configuration: tuple[Any, ...]) -> Callable[..., None]:
        return functools.partial(self._launch, dimensions(configuration))

    def _launch(self, sizes: tuple[int, ...], *arguments: Any) -> None:
        device, packed = self.kernel.signature.pack(sizes, arguments)
        if sizes[0] and sizes[1] and sizes[2]:
            original, variant = self._variants.get(device) or self._prepare(device)
            key = self.kernel.signature.key(packed)
            for index, value in self._guard:
                if key[index] != value:
                    variant = original
            variant.launches += 1
            assert variant.run
            variant.run(sizes, packed)

    def report(self) -> "pd.DataFrame":
        return _report(self.kernel, [(device, v) for device, pair in self._variants.items() for v in pair])

    @property
    def ptx(self) -> str:
        return str(rewrite(self.kernel.analysis, self._bits, self.method).module)

    def __getstate__(self) -> dict[str, Any]:
        """A copy builds its variant at its first launch."""
        return {**vars(self), "_variants": {}}


def _report(kernel: Kernel, variants: list[tuple[torch.device | None, Variant]]) -> "pd.DataFrame":
    import pandas as pd

    return pd.DataFrame(
        {
            "device": [str(device) for device, _ in variants],
            **{name: [getattr(v, name) for _, v in variants] for name in ("method", "state", "launches")},
            "ready_ms": np.array([v.ready_s for _, v in variants], float) * 1e3,
            "time_us": np.array([v.time_s for _, v in variants], float) * 1e6,
            "speedup": np.array([v.speedup for _, v in variants], float),
            "values": [kernel.signature.readable(v.values) for _, v in variants],
            "note": [v.note for _, v in variants],
        }
    )
