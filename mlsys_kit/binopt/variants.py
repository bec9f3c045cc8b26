"""A template is compiled once for its loop shape. After that, a variant is a patch and a load."""

import functools
import struct
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from mlsys_kit.binopt import ptx
from mlsys_kit.binopt.analysis import Analysis
from mlsys_kit.binopt.cubin import Unpatchable
from mlsys_kit.binopt.holes import Recipe
from mlsys_kit.binopt.signature import HEADER
from mlsys_kit.binopt.source import Program
from mlsys_kit.binopt.specialize import Specialized, specialize
from mlsys_kit.binopt.targets import Loader, Run, Target
from mlsys_kit.hardware import cache

Method = Literal["patch", "recompile", "arguments"]
"""`arguments` is the template with its holes passed as arguments: everything but the patch itself."""

Template = tuple[Recipe, Loader] | str  # a string says why there is none

MAX_TEMPLATES = 16


@dataclass(eq=False)
class Variant:
    method: str
    values: Mapping[str, int]  # the guard: it is right only for launches with these bits
    run: Run | None = None
    state: str = "building"  # then "on trial" or "failed"; "active" or "dropped"; "replaced" or "evicted"
    ready_s: float | None = None
    time_s: float | None = None
    speedup: float | None = None  # over the original
    launches: int = 0
    note: str = ""


def rewrite(
    analysis: Analysis, values: Mapping[str, int], method: Method, for_llvm: bool = False
) -> Specialized:
    """The PTX that `method` compiles for these values."""
    fixed = values.keys() if method == "recompile" else analysis.shaping(values)
    holes = [name for name in values if name not in fixed]
    return specialize(
        analysis, {name: values[name] for name in fixed}, holes, method == "arguments", for_llvm
    )


class Builder:
    """Builds one kernel's variants for one device."""

    def __init__(self, program: Program, target: Target) -> None:
        self.program, self.target = program, target
        self._templates: dict[tuple[object, ...], Template] = {}
        start_s = time.perf_counter()
        self.original = self._loader(program.module)({})
        self.original_ready_s = time.perf_counter() - start_s

    @functools.cached_property
    def analysis(self) -> Analysis:
        return Analysis(self.program)

    def rewrite(self, values: Mapping[str, int], method: Method) -> Specialized:
        return rewrite(self.analysis, values, method, for_llvm=self.target.device.type == "cpu")

    def build(self, variant: Variant, method: Method) -> None:
        start_s, values = time.perf_counter(), variant.values
        template = self._template(variant, method) if method != "recompile" else ""
        if isinstance(template, str):
            variant.method, variant.note = "recompile", template
            module = self.rewrite(values, "recompile").module
            variant.run = self.target.loader(module, self.target.compile(self.program, module))({})
        elif method == "patch":
            recipe, load = template
            variant.run = load(recipe.fill(values))
        else:
            recipe, load = template
            variant.run = self._appending(load({}), list(recipe.fill(values).values()))
        variant.ready_s = time.perf_counter() - start_s

    def _template(self, variant: Variant, method: Method) -> Template:
        fixed = self.analysis.shaping(variant.values)
        key = (
            method,
            frozenset((name, value if name in fixed else None) for name, value in variant.values.items()),
        )
        template = self._templates.pop(key, None)
        if template is None:
            variant.note = "made the template"
            specialized = self.rewrite(variant.values, method)
            try:
                template = specialized.recipe, self._loader(specialized.module)
            except Unpatchable as reason:
                template = f"recompiled, because {reason}"
        self._templates[key] = template  # last, as the most recently used
        if len(self._templates) > MAX_TEMPLATES:
            del self._templates[next(iter(self._templates))]
        return template

    def _loader(self, module: ptx.Module) -> Loader:
        key = f"{self.target.identity}\n{module.sizes}\n{module}"
        code = cache.read("binopt", key)
        if code is None:
            code = self.target.compile(self.program, module)
            cache.write("binopt", key, code)
        return self.target.loader(module, code)

    def _appending(self, run: Run, words: list[int]) -> Run:
        size = HEADER.size + ptx.offsets(self.program.module.kernel.parameters)[-1]
        tail = struct.pack(f"={-size % 4}x{len(words)}I", *words) if words else b""
        return lambda sizes, packed: run(sizes, packed + tail)
