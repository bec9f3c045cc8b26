"""Some nodes of a graph as one native function, by way of `schedule.lower`."""

import operator
from collections.abc import Sequence
from typing import Any

from mlsys_kit.controlflow import ops, swap
from mlsys_kit.controlflow.graph import Cond, Loop, Node, Op, Region, Value, free_values, map_values
from mlsys_kit.controlflow.ops import aten

_ON_NUMBERS = {
    getattr(operator, name): getattr(aten, name).Tensor
    for name in ("lt", "le", "gt", "ge", "eq", "ne", "add", "sub")
}
_ON_NUMBERS |= {operator.and_: aten.bitwise_and.Tensor, operator.or_: aten.bitwise_or.Tensor}
_ON_NUMBERS |= {operator.not_: aten.bitwise_not.default, operator.mod: aten.remainder.Tensor}


class NativeBlock:
    """Call it with the values of `inputs`, for those of `outputs`. It lets go of the GIL while it runs.

    Making one raises NotImplementedError, with the reason, if a node does not lower. It compiles nothing.
    """

    __name__ = "native"
    allocates = True

    def __init__(self, nodes: Sequence[Node], outputs: Sequence[Value]) -> None:
        from mlsys_kit.schedule import lower

        region = Region(tuple(nodes), tuple(outputs))
        self.inputs, self.outputs = tuple(free_values(region)), region.results
        _check_on_cpu(self.inputs)

        def write(program: Any, *given: Any) -> list[Any]:
            return _write(program, region, dict(zip(self.inputs, given, strict=True)))

        self.function = lower(write, self.inputs, self.outputs)

    def __call__(self, *inputs: Any) -> list[Any]:
        return self.function(*inputs)


def _write(program: Any, region: Region, known: dict[Value, Any]) -> list[Any]:
    for node in region.nodes:
        _check_on_cpu(node.outputs)
        if isinstance(node, Cond):
            branches = [lambda branch=branch: _write(program, branch, known) for branch in node.regions]
            results = program.cond(known[node.predicate], *branches)
        elif isinstance(node, Loop):
            results = _write_loop(program, node, known)
        else:
            program.note = node.line and f"In {node.line}."
            try:
                results = _write_op(program, node, *map_values(known.__getitem__, (node.args, node.kwargs)))
            except NotImplementedError as error:
                raise NotImplementedError(f"{error}{node.line and f' ({node.line})'}") from None
        known.update(zip(node.outputs, results, strict=True))
    return [known[result] for result in region.results]


def _write_loop(program: Any, loop: Loop, known: dict[Value, Any]) -> list[Any]:
    def run(region: Region, state: Sequence[Any]) -> list[Any]:
        known.update(zip(loop.variables, state, strict=True))
        return _write(program, region, known)

    initial = [known[first] for first in loop.initial]
    return program.loop(
        initial, lambda *state: run(loop.test, state)[0], lambda *state: run(loop.body, state)
    )


def _write_op(program: Any, op: Op, args: Any, kwargs: Any) -> list[Any]:
    match op.target:
        case ops.item:
            return [args[0]]
        case ops.constant:
            return program.apply(aten.full.default, [(), *args], {}, op.outputs)
        case ops.take:
            return [program.take(*args)]
        case ops.put | ops.add_at:
            return [program.put(*args, accumulate=op.target is ops.add_at)]
        case ops.check:
            program.check(*args)
            return []
        case swap.Tape.push | swap.pop:
            raise NotImplementedError("a stack that swaps")
        case ops.new_stack | ops.nothing:
            return [program.undefined(op.outputs[0])]
        case ops.push:
            return [program.push(*args)]
        case ops.pop:
            return program.pop(args[0], op.outputs[1:])
    return program.apply(_ON_NUMBERS.get(op.target, op.target), args, kwargs, op.outputs)


def _check_on_cpu(values: Sequence[Value]) -> None:
    for value in values:
        if value.device.type != "cpu" and value.kind == "tensor":
            raise NotImplementedError(f"a tensor on {value.device}")
