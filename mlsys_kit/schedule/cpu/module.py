"""Many statements as functions of one LLVM module, for a caller that writes the code between them."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from mlsys_kit.hardware.descriptions import description
from mlsys_kit.schedule import ranking
from mlsys_kit.schedule.cpu.generate import Function, generate
from mlsys_kit.schedule.expressions import Statement
from mlsys_kit.schedule.nest import Layout, analyse


class Module:
    """Each function runs on the calling thread under the model's first pick, and keeps no state."""

    def __init__(self) -> None:
        self.device = replace(description("cpu"), units=1)
        self._functions: dict[object, Function] = {}

    def add(self, statement: Statement, extents: dict[str, int], layouts: Mapping[str, Layout]) -> Function:
        """`void @name(ptr, ...)`, which takes the tensors named by `parameters`, with the output last.

        The statement has at most one reduction, which is not a mean. Its output is not empty and overlaps
        no input. A statement that was added before, with the same names and layouts, shares its function.
        """
        nest = analyse(statement, extents, layouts)
        key = tuple(nest.extents.items()), nest.output, nest.value
        if key not in self._functions:
            name = f"statement{len(self._functions)}"
            self._functions[key] = generate(nest, ranking.ranked(nest, self.device)[0], name)
        return self._functions[key]

    def source(self, definitions: str = "", declarations: Iterable[str] = ()) -> str:
        """The whole module, with the caller's own functions and what those call."""
        functions = self._functions.values()
        declared = set(declarations).union(*(function.declarations for function in functions))
        return "\n".join([*(function.definitions for function in functions), definitions, *sorted(declared)])
