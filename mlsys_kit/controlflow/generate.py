"""A graph as straight-line Python: a real `while`, a real `if`, and one call for each op.

```
def forward(v, a):
    v1 = v
    while True:
        if not lt(v1, 100): break
        v1 = mul(v1, a)
```
"""

import itertools
import keyword
import linecache
import math
import operator
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from mlsys_kit.controlflow import ops
from mlsys_kit.controlflow.graph import Cond, Graph, Loop, Op, Region, Value, map_values, reads
from mlsys_kit.controlflow.torch_internals import fastest_binding

_INLINE = {
    ops.take: "{0}.select({1}, {2})",
    ops.item: "{0}.item()",
    ops.constant: "{0}",
    ops.pop: "{0}",
    ops.new_stack: "None",
    ops.nothing: "None",
    operator.not_: "not {0}",
}
_SYMBOLS = {"add": "+", "sub": "-", "mod": "%", "and_": "&", "or_": "|"}
_SYMBOLS |= {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_INLINE |= {getattr(operator, name): f"{{0}} {symbol} {{1}}" for name, symbol in _SYMBOLS.items()}
_ARITHMETIC = {"add", "sub", "mul", "div", "lt", "le", "gt", "ge"}
_WORTH_FREEING_BYTES = 4096

_file_numbers = itertools.count(1)


class Writer:
    """Turns nodes into lines of Python, and keeps the objects that those lines name."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.namespace: dict[str, Any] = {}
        self._names: dict[Any, str] = {}
        self._taken: set[str] = {"forward", "backward"}

    def name(self, thing: Any, hint: str = "") -> str:
        """The name of a value, or of a function or constant, which goes into the namespace."""
        key = thing if isinstance(thing, Value | torch.device) else id(thing)
        if key not in self._names:
            hint = hint or thing.name
            stem = hint if hint.isascii() and hint.isidentifier() and not keyword.iskeyword(hint) else "t"
            numbered = (f"{stem}{number}" for number in itertools.count(len(self._names)))
            candidates = itertools.chain([stem] if stem == hint else [], numbered)
            self._names[key] = next(each for each in candidates if each not in self._taken)
            self._taken.add(self._names[key])
            if not isinstance(thing, Value):
                self.namespace[self._names[key]] = thing
        return self._names[key]

    def call_them(self, names: dict[Value, str]) -> None:
        self._names |= names

    def names(self, values: Iterable[Value]) -> str:
        return ", ".join(map(self.name, values))

    def expression(self, op: Op) -> str:
        if op.target in _INLINE:
            return _INLINE[op.target].format(*map(self._argument, op.args))
        if op.target is ops.push:
            return f"({self.names(op.args)})"
        target, args = _prepared(op)
        keywords = [f"{key}={self._argument(item)}" for key, item in op.kwargs.items()]
        return f"{self.name(target, op.name)}({', '.join([*map(self._argument, args), *keywords])})"

    def _argument(self, item: Any) -> str:
        if isinstance(item, Value):
            return self.name(item)
        if isinstance(item, list | tuple):
            return f"[{', '.join(map(self._argument, item))}]"
        if item is None or type(item) in (bool, int) or (type(item) is float and math.isfinite(item)):
            return repr(item)
        return self.name(
            item, str(item).rpartition(".")[2] if isinstance(item, torch.dtype | torch.device) else "c"
        )

    def region(self, region: Region, targets: Iterable[Value], indent: str) -> None:
        """Write the region's nodes, then the assignment of its results to `targets`."""
        last_read = {value: node for node in region.nodes for value in reads(node)}
        own = {value for node in region.nodes for value in node.outputs} - set(region.results)
        for node in region.nodes:
            if isinstance(node, Op):
                assigned = f"{self.names(node.outputs)}{',' * node.unpack} = " if node.outputs else ""
                where = f"  # {node.line!a}".replace("'", "") if node.line else ""
                self.lines.append(f"{indent}{assigned}{self.expression(node)}{where}")
            elif isinstance(node, Cond):
                for heading, branch in zip(
                    (f"if {self.name(node.predicate)}:", "else:"), node.regions, strict=True
                ):
                    self.lines.append(indent + heading)
                    self.region(branch, node.outputs, indent + "    ")
                    if not (branch.nodes or branch.results):
                        self.lines.append(f"{indent}    pass")
            else:
                self._loop(node, indent)
            spent = [
                value for value in dict.fromkeys(reads(node)) if value in own and last_read[value] is node
            ]
            if large := [value for value in spent if value.size_bytes >= _WORTH_FREEING_BYTES]:
                self.lines.append(f"{indent}del {self.names(large)}")
        self._assign(targets, region.results, indent)

    def _loop(self, loop: Loop, indent: str) -> None:
        self._assign(loop.variables, loop.initial, indent)
        self.lines.append(f"{indent}while True:")
        self.region(loop.test, (), indent + "    ")
        self.lines.append(f"{indent}    if not {self.name(loop.test.results[0])}: break")
        self.region(loop.body, loop.variables, indent + "    ")
        self._assign(loop.outputs, loop.variables, indent)

    def _assign(self, targets: Iterable[Value], sources: Iterable[Value], indent: str) -> None:
        if left := self.names(targets):
            self.lines.append(f"{indent}{left} = {self.names(sources)}")

    def define(self, name: str) -> Callable[..., Any]:
        """Run the lines so far. The source is registered, so that a traceback shows it."""
        source, filename = "\n".join(self.lines) + "\n", f"<controlflow {next(_file_numbers)}>"
        exec(compile(source, filename, "exec"), self.namespace)
        function = self.namespace.pop(name)
        function.source = source
        linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
        weakref.finalize(function, linecache.cache.pop, filename, None)
        return function


def generate(graph: Graph, name: str) -> Callable[..., Any]:
    """A function from the graph's inputs to a list of its results. Its `source` attribute has its text."""
    writer = Writer()
    writer.lines.append(f"def {name}({writer.names(graph.inputs)}):")
    writer.region(graph.body, (), "    ")
    writer.lines.append(f"    return [{writer.names(graph.body.results)}]")
    return writer.define(name)


def _prepared(op: Op) -> tuple[Any, tuple[Any, ...]]:
    """The quickest way to make an op's call."""
    target, args = op.target, op.args
    if not hasattr(target, "overloadpacket"):
        return target, args
    if target is ops.aten.reshape.default:
        return torch.Tensor.reshape, args
    if op.name.rstrip("_") in _ARITHMETIC and len(args) == 2 and type(args[1]) in (int, float):
        x = args[0]
        # Torch would wrap the number in a tensor and convert its type at every call.
        if isinstance(x, Value) and x.device.type == "cpu" and x.dtype in (torch.float32, torch.float64):
            return getattr(torch.Tensor, op.name), (x, torch.tensor(args[1], dtype=x.dtype, device="cpu"))

    def example(value: Value) -> Any:
        return 0 if value.kind == "number" else torch.empty(value.shape, dtype=value.dtype, device="meta")

    return fastest_binding(target, map_values(example, args), map_values(example, op.kwargs)), args
