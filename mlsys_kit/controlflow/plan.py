"""A graph as numbered blocks over fixed buffers, which is the form that a CUDA graph can hold.

A block is straight-line code that ends by choosing the next block. All progress lives in that one number
and in the buffers, so a run can stop at the top of any loop, however deep, and carry on later.
"""

from dataclasses import dataclass, field, replace

from mlsys_kit.controlflow import ops
from mlsys_kit.controlflow.graph import Cond, Graph, Loop, Op, Region, Value, all_ops

# A capture that meets one of these fails, and torch does not always clean up after a failed capture.
_WAIT_FOR_THE_HOST = {"_linalg_check_errors", "_linalg_eigh", "_linalg_svd", "linalg_eig", "_linalg_eigvals"}
_WAIT_FOR_THE_HOST |= {
    "linalg_lstsq",
    "linalg_pinv",
    "linalg_matrix_exp",
    "_cholesky_solve_helper",
    "_ctc_loss",
}


def move(*values: object) -> tuple[object, ...]:
    """Assigns several variables at once."""
    return values


@dataclass(eq=False)
class Block:
    number: int
    in_branch: bool  # whether a trip of the loop around it can pass it by
    ops: list[Op] = field(default_factory=list)
    predicate: Value | None = None
    following: tuple[int, ...] = ()  # one block, or those for a true and a false predicate
    stack: str = ""  # the stack that its push or pop uses, by the name of the forward loop


@dataclass(eq=False)
class Repeat:
    """A loop: it goes round while the next block is one of `first` to `last`."""

    first: int
    last: int
    steps: list["Block | Repeat"]
    stack: str


@dataclass(frozen=True)
class Plan:
    graph: Graph
    steps: list[Block | Repeat]
    blocks: dict[int, Block]  # numbered from 1, in program order
    loops: dict[int, Repeat]  # by first block
    stacks: dict[str, tuple[Value, ...]]  # the values in one entry
    buffered: list[Value]  # those that pass from one block to another

    @property
    def done(self) -> int:
        return len(self.blocks) + 1


def obstacle(*graphs: Graph) -> str | None:
    """Why fixed buffers and a CUDA graph cannot hold these graphs, if they cannot."""
    for graph in graphs:
        found = all_ops(graph.body)
        for op in found:
            if ops.is_random(op):
                return f"{op.name} draws random numbers ({op.line})"
            if op.name in _WAIT_FOR_THE_HOST:
                return f"{op.name} reads a result on the host ({op.line})"
        if {ops.push, ops.pop} <= {op.target for op in found}:
            return "it takes the gradient of a loop itself"
    return None


def make_plan(graph: Graph) -> Plan:
    blocks: dict[int, Block] = {}
    loops: dict[int, Repeat] = {}
    stacks: dict[str, tuple[Value, ...]] = {}

    def current() -> Block:
        return blocks[len(blocks)]

    def begin(steps: list[Block | Repeat], in_branch: bool, stack: str) -> Block:
        blocks[len(blocks) + 1] = Block(len(blocks) + 1, in_branch, stack=stack)
        steps.append(current())
        return current()

    def assign(targets: tuple[Value, ...], sources: tuple[Value, ...]) -> None:
        pairs = [(t, s) for t, s in zip(targets, sources, strict=True) if t.kind != "stack"]
        current().ops.append(Op(move, tuple(s for _, s in pairs), tuple(t for t, _ in pairs), unpack=True))

    def add_op(op: Op) -> None:
        # A stack's place in its loop says which it is, so stacks need not be values here.
        if op.target is ops.push:
            op = replace(op, args=_tensors(op.args), outputs=())
            stacks[current().stack] = op.args
        elif op.target is ops.pop:
            op = replace(op, args=(), outputs=_tensors(op.outputs))
            stacks[current().stack] = op.outputs
        if not op.outputs or op.outputs[0].kind != "stack":
            current().ops.append(op)

    def add_cond(cond: Cond, steps: list[Block | Repeat]) -> None:
        before, ends = current(), []
        before.predicate = cond.predicate
        for branch in cond.regions:
            before.following += (begin(steps, True, before.stack).number,)
            add_region(branch, steps)
            assign(cond.outputs, branch.results)
            ends.append(current())
        after = begin(steps, before.in_branch, before.stack)
        for end in ends:
            end.following = (after.number,)

    def add_loop(loop: Loop, steps: list[Block | Repeat]) -> None:
        """The test stands both before the loop and at the end of its body, so a simple trip is one block."""

        def test(sources: tuple[Value, ...], into: list[Block | Repeat]) -> Block:
            assign(loop.variables, sources)
            add_region(loop.test, into)
            current().predicate = loop.test.results[0]
            return current()

        before = test(loop.initial, steps)
        repeat = loops[len(blocks) + 1] = Repeat(len(blocks) + 1, 0, [], loop.reverses or loop.name)
        begin(repeat.steps, False, repeat.stack)
        add_region(loop.body, repeat.steps)
        end = test(loop.body.results, repeat.steps)
        repeat.last = end.number
        steps.append(repeat)
        before.following = end.following = (repeat.first, begin(steps, before.in_branch, before.stack).number)
        assign(loop.outputs, loop.variables)

    def add_region(region: Region, steps: list[Block | Repeat]) -> None:
        for node in region.nodes:
            if isinstance(node, Op):
                add_op(node)
            elif isinstance(node, Cond):
                add_cond(node, steps)
            else:
                add_loop(node, steps)

    steps: list[Block | Repeat] = []
    begin(steps, False, "")
    add_region(graph.body, steps)
    current().following = (len(blocks) + 1,)
    _repeat_input_views(graph, list(blocks.values()))
    crossing = [*graph.body.results, *(value for block in blocks.values() for value in imports(block))]
    return Plan(graph, steps, blocks, loops, stacks, list(dict.fromkeys(_tensors(tuple(crossing)))))


def imports(block: Block) -> list[Value]:
    """The values that a block reads from buffers."""
    needed: dict[Value, None] = dict.fromkeys([block.predicate] if block.predicate else [])
    for op in reversed(block.ops):
        for output in op.outputs:
            needed.pop(output, None)
        needed |= dict.fromkeys(op.inputs)
    return list(needed)


def _repeat_input_views(graph: Graph, blocks: list[Block]) -> None:
    """Each block makes its own `weight.t()`, or every call would copy the weight into a buffer."""
    views: dict[Value, Op] = {}
    for op in graph.body.nodes:
        if isinstance(op, Op) and ops.is_view(op) and all(x in views or x in graph.inputs for x in op.inputs):
            views |= dict.fromkeys(op.outputs, op)
    for block in blocks:
        while wanted := [value for value in imports(block) if value in views]:
            block.ops.insert(0, views[wanted[0]])


def _tensors(values: tuple[Value, ...]) -> tuple[Value, ...]:
    return tuple(value for value in values if value.kind != "stack")
