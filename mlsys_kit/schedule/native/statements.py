"""A reduction or a product is a statement of the language, which the generator schedules like any other."""

from mlsys_kit.hardware.descriptions import description
from mlsys_kit.schedule import expressions, ranking
from mlsys_kit.schedule.cpu.generate import Function, generate
from mlsys_kit.schedule.cpu.module import Module
from mlsys_kit.schedule.native import costs, ir
from mlsys_kit.schedule.native.ir import View
from mlsys_kit.schedule.nest import Layout, Nest, analyse
from mlsys_kit.schedule.space import Schedule


class Statements(Module):
    def call(self, reduction: ir.Reduce, in_place: bool = False) -> tuple[Function, list[View]] | None:
        """A function and its arguments. None if the target is also read, and no schedule is safe for that."""
        target, names = reduction.target, dict[View, str]()
        extents = {f"i{axis}": extent for axis, extent in enumerate(target.shape)}
        kept = {index: stride for index, stride in zip(extents, target.strides, strict=True) if stride}

        def translated(node: ir.Expr) -> expressions.Expr:
            if isinstance(node, ir.Apply):
                return expressions.call(node.function, *map(translated, node.arguments))
            if isinstance(node, View):
                return expressions.Read.at(names.setdefault(node, f"t{len(names)}"), tuple(extents))
            return float(node.value)  # type: ignore[attr-defined]

        reduced = tuple(index for index in extents if index not in kept)
        value: expressions.Expr = expressions.Reduce(reduction.kind, reduced, translated(reduction.value))
        if reduction.start:
            value = expressions.call("add", value, translated(reduction.start))
        layouts = {name: Layout(view.shape, view.strides, view.dtype) for view, name in names.items()}
        layouts["out"] = Layout(tuple(map(extents.__getitem__, kept)), tuple(kept.values()), target.dtype)
        statement = expressions.Statement("out", tuple(kept), value)
        threaded = costs.uses_threads(reduction)
        if in_place or threaded:
            function = self._add_choosily(analyse(statement, extents, layouts), in_place, threaded)
        else:
            function = self.add(statement, extents, layouts)
        views = {name: view for view, name in names.items()} | {"out": target}
        return (function, [views[name] for name in function.parameters]) if function else None

    def _add_choosily(self, nest: Nest, in_place: bool, threaded: bool) -> Function | None:
        """As `add`, but under the model's first pick among the schedules that suit."""
        key = in_place, tuple(nest.extents.items()), nest.output, nest.value
        if key not in self._functions:
            ranked = ranking.ranked(nest, description("cpu") if threaded else self.device)
            suited = [each for each in ranked if each.split == 1 and (not in_place or _is_exact(nest, each))]
            if not suited:
                return None
            self._functions[key] = generate(nest, suited[0], f"statement{len(self._functions)}")
        return self._functions[key]


def _is_exact(nest: Nest, schedule: Schedule) -> bool:
    """A ragged block, tile or vector moves back, and would add to some elements twice."""
    for index in nest.parallel:
        block, tile = schedule.tiles.get(index, 1), schedule.registers.get(index, 1)
        lanes = min(tile, schedule.width) if index == schedule.vector else 1
        if nest.extents[index] % block or block % tile or tile % lanes:
            return False
    return True
