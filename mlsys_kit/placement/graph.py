"""A model's forward pass as named ops, from `torch.export`.

The graph is left as exported, not decomposed: `batch_norm` or `lstm_cell` then picks its own kernel on
whichever device it lands, and results equal the model's. In-place ops stay too, and bind their neighbours.
"""

import collections
import copy
import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export.graph_signature import InputKind

from mlsys_kit.placement import private
from mlsys_kit.placement.exporting import export
from mlsys_kit.placement.private import tensors
from mlsys_kit.placement.settings import Settings
from mlsys_kit.placement.units import DisjointSets


@dataclass(frozen=True)
class Graph:
    module: fx.GraphModule
    ops: dict[str, fx.Node]  # in running order; a weight or an input stands just before its first reader
    owner: dict[fx.Node, str]  # the op that makes each value, also each item of an op's tuple
    arguments: dict[fx.Node, int]  # the leaves that are the call's arguments, by position when flattened
    attributes: dict[fx.Node, str]  # the other leaves, by their path from the model
    state: frozenset[fx.Node]  # the attributes that are parameters or buffers
    constants: dict[str, Tensor]  # tensors that the trace found elsewhere than in attributes
    written: frozenset[fx.Node]  # the leaves that the forward pass changes
    colocate: dict[str, str]  # for ops that must share a device, their common label
    after: dict[str, str]  # each random op's predecessor: in this order they draw what the model would
    outputs: tuple[Any, ...]
    output_structure: Any

    @functools.cached_property
    def leaves(self) -> list[fx.Node]:
        return [node for node in self.ops.values() if node.op == "placeholder"]

    def inputs(self, node: fx.Node) -> list[fx.Node]:
        return [value for value in node.all_input_nodes if value.op != "get_attr"]

    def leaf_reader(self, model: nn.Module) -> Callable[[list[Any]], list[Tensor]]:
        """A function from a call's flattened arguments to the leaves' current values."""

        def place(leaf: fx.Node) -> tuple[Any, Any]:
            if leaf in self.arguments:
                return None, self.arguments[leaf]
            if (path := self.attributes[leaf]) in self.constants:
                return self.constants, path
            module, _, name = path.rpartition(".")
            return private.table_of(model.get_submodule(module), name), name

        places = [place(leaf) for leaf in self.leaves]
        return lambda flat: [(flat if table is None else table)[key] for table, key in places]


def trace(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Graph:
    program = export(model, args, kwargs)
    graph = program.graph
    for node in graph.find_nodes(op="call_function", target=private.ASSERT_METADATA):
        graph.erase_node(node)  # it would insist on the device of the trace
    specs = dict(zip(graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True))
    arguments = {leaf: i for i, leaf in enumerate(n for n in specs if specs[n].kind == InputKind.USER_INPUT)}
    attributes = {leaf: spec.target for leaf, spec in specs.items() if spec.target}
    state = {leaf for leaf, spec in specs.items() if spec.kind in (InputKind.PARAMETER, InputKind.BUFFER)}

    ops: dict[str, fx.Node] = {}
    owner: dict[fx.Node, str] = {}
    repeats: collections.Counter[str] = collections.Counter()

    def add(node: fx.Node, name: str) -> None:
        """A name depends only on the op's own module, so most survive a change of mode or shape."""
        repeats[name] += 1
        owner[node] = name if repeats[name] == 1 else f"{name}#{repeats[name]}"
        ops[owner[node]] = node

    for node in graph.nodes:
        for leaf in node.all_input_nodes:
            if leaf in specs and leaf not in owner:
                add(leaf, attributes.get(leaf, leaf.name))
        if node.target is operator.getitem:
            owner[node] = owner[node.args[0]]
        elif node.op == "call_function":
            path, _ = [("", ""), *node.meta.get("nn_module_stack", {}).values()][-1]
            add(node, f"{path}.{kind(node)}".lstrip("."))

    written, colocate = _bound_by_writes(ops, owner)
    random = [name for name, node in ops.items() if any(map(_is_random, _with_nested(node)))]
    return Graph(
        program.graph_module,
        ops,
        owner,
        arguments,
        attributes,
        frozenset(state),
        _constants(model, program.constants),
        written,
        colocate,
        {later: earlier for earlier, later in itertools.pairwise(random)},
        tuple(graph.output_node().args[0]),  # type: ignore[arg-type]
        program.call_spec.out_spec,
    )


def kind(node: fx.Node) -> str:
    return "leaf" if node.op == "placeholder" else getattr(node.target, "__name__", "op").partition(".")[0]


def items(node: fx.Node) -> list[fx.Node]:
    """The nodes that pick an item from this op's tuple."""
    return [n for user in node.users if user.target is operator.getitem for n in (user, *items(user))]


def storages(node: fx.Node) -> set[int]:
    return {private.storage_id(tensor) for tensor in tensors(node.meta.get("val"))}


def writes(node: fx.Node) -> list[fx.Node]:
    """The inputs that an op changes in place."""
    if any(writes(inner) for inner in _with_nested(node) if inner is not node):
        return [value for value in node.all_input_nodes if value.op != "get_attr"]
    named = list(private.arguments(node))
    updates = any(name in ("training", "use_input_stats") and value for name, value, _ in named)
    # Batch norm does not declare that it updates its statistics.
    changed = [
        value for name, value, declared in named if declared or (updates and name.startswith("running_"))
    ]
    return [value for value in private.tree_leaves(changed) if isinstance(value, fx.Node)]


def on_memory(arguments: Any, memory: torch.device) -> Any:
    """An op such as `ones` names the device of the trace. It must name its own."""
    return fx.node.map_aggregate(
        arguments, lambda value: memory if isinstance(value, torch.device) else value
    )


def region(node: fx.Node, memory: torch.device) -> Any:
    """What a `get_attr` node names, such as the body of a `no_grad` block, made to run in that memory."""
    body = copy.deepcopy(getattr(node.graph.owning_module, str(node.target)))
    for module in body.modules() if isinstance(body, fx.GraphModule) else ():
        if isinstance(module, fx.GraphModule):
            for inner in module.graph.nodes:
                inner.args, inner.kwargs = on_memory((inner.args, inner.kwargs), memory)
            module.recompile()
    return body


def _bound_by_writes(
    ops: dict[str, fx.Node], owner: dict[fx.Node, str]
) -> tuple[frozenset[fx.Node], dict[str, str]]:
    """Memory that is written in place stays on one device until its last write.

    So the ops that make or read a view of it before then share the writer's device. What the last write
    returns may travel.
    """
    names = list(ops)
    position = {name: index for index, name in enumerate(names)}
    last_write = {
        s: position[name] for name, op in ops.items() for value in writes(op) for s in storages(value)
    }
    sets, written = DisjointSets(len(names)), set()
    for value, name in owner.items():
        for storage in storages(value) & last_write.keys():
            if position[name] < last_write[storage]:
                if value.op == "placeholder":
                    written.add(value)
                for other in (value, *value.users):
                    if other in owner:
                        sets.join(last_write[storage], position[owner[other]])
    roots = sets.roots().tolist()
    sizes = collections.Counter(roots)
    return frozenset(written), {name: names[r] for name, r in zip(names, roots, strict=True) if sizes[r] > 1}


def _with_nested(node: fx.Node) -> Iterator[fx.Node]:
    """An op and the ops inside it, if it is a region such as `no_grad` or a `torch.cond`."""
    yield node
    for value in node.all_input_nodes:
        if value.op == "get_attr":
            body = getattr(node.graph.owning_module, str(value.target))
            for inner in body.graph.nodes if isinstance(body, fx.GraphModule) else ():
                yield from _with_nested(inner)


def _is_random(node: fx.Node) -> bool:
    switches = [v for name, v, _ in private.arguments(node) if name in ("p", "dropout", "dropout_p", "train")]
    is_off = kind(node).rstrip("_") != "bernoulli" and any(value in (0, False) for value in switches)
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) and not is_off


def _constants(model: nn.Module, lifted: dict[str, Any]) -> dict[str, Tensor]:
    """Of a weight that is not registered, as in a plain list of layers, export keeps only the data."""
    constants = {path: value for path, value in lifted.items() if not _has(model, path)}
    held = {id(tensor): tensor for tensor in Settings(model).tensors} if constants else {}
    weights = {
        (x.data_ptr(), x.shape): x for x in held.values() if isinstance(x, nn.Parameter) and x.data_ptr()
    }
    return {
        path: x if id(x) in held else weights.get((x.data_ptr(), x.shape), x) for path, x in constants.items()
    }


def _has(model: nn.Module, path: str) -> bool:
    module, _, name = path.rpartition(".")
    try:
        return isinstance(getattr(model.get_submodule(module), name), Tensor)
    except AttributeError:
        return False
