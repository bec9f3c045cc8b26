"""A flat dataflow graph as a diagram, and tokens on it."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import pandas as pd
import torch

from mlsys_kit.controlflow.dataflow import Vertex
from mlsys_kit.controlflow.inspection import FunctionGraph
from mlsys_kit.controlflow.tokens import Firing, Tag
from mlsys_kit.views.diagrams import Diagram, literal, new_graph

MAX_UNFOLDED = 60
LIVE, DEAD = "#009E73", "#D55E00"
_KIND_FILLS = {"Op": "white", "Input": "#EEEEEE", "Output": "#EEEEEE", "Send": "#FBE3B0", "Recv": "#FBE3B0"}
_PRIMITIVE_FILL = "#D6EAF8"
_DEVICE_FILLS = ("#F3F8FC", "#FEF8EC", "#EEF9F4", "#FCF1F7")


def draw_graph(graph: FunctionGraph, fold: bool | None = None) -> Diagram:
    """A box for each device, and inside it for each loop.

    Purple edges carry predicates, blue ones lead to the next iteration, and dashed ones only life or death.
    A large graph is folded: the nodes of one kind in one loop become one.
    """
    vertices = graph.vertices
    fold = len(vertices) > MAX_UNFOLDED if fold is None else fold
    groups: dict[Any, list[Vertex]] = defaultdict(list)
    for vertex in vertices:
        groups[(vertex.device, vertex.frame, vertex.kind) if fold else vertex].append(vertex)
    number = {vertex: k for k, vertex in enumerate(vertices)}
    node = {vertex: str(number[group[0]]) for group in groups.values() for vertex in group}

    drawing = new_graph(newrank="true", ranksep="0.18")
    devices = sorted({vertex.device for vertex in vertices})
    for first, *rest in groups.values():
        box = drawing
        if len(devices) > 1:
            fill = _DEVICE_FILLS[devices.index(first.device) % len(_DEVICE_FILLS)]
            box = _box(box, first.device, first.device or graph.home, style="filled", fillcolor=fill)
        for loop in first.frame:
            box = _box(box, f"{first.device} {loop}", loop, style="dashed")
        label = f"{len(rest) + 1} x {first.kind}" if rest else first.name
        box.add_node(
            node[first], label=literal(label), fillcolor=_KIND_FILLS.get(first.kind, _PRIMITIVE_FILL)
        )

    edges: dict[tuple[str, str, int], dict[str, str]] = {}
    for vertex in vertices:
        for k, (source, output) in enumerate(vertex.sources):
            style = {"style": "dashed"} if k == len(vertex.inputs) else {}
            if source.kind == "Switch" and not fold:
                style["label"] = " T" if output else " F"
            if vertex.kind == "Switch" and k == 1:
                style["color"] = "#C9A0C4"
            if source.kind == "Send":
                style |= {"color": "#B85C00", "penwidth": "1.6"}
            ends = node[source], node[vertex]
            if source.kind == "NextIteration":  # laid out downwards, or it would wander round the whole loop
                ends, style = ends[::-1], {"dir": "back", "color": "#8DB8D8"}
            if not fold or ends[0] != ends[1]:
                edges.setdefault((*ends, 0 if fold else k), style)
    for (tail, head, _), style in edges.items():
        drawing.add_edge(tail, head, **style)
    return Diagram.of(drawing)


def _box(parent: Any, key: str, label: str, **style: str) -> Any:
    name = f"cluster {key}"
    made = parent.get_subgraph(name)
    options = {"label": literal(label), "labeljust": "l", "color": "#999999", **style}
    return parent.add_subgraph(name=name, **options) if made is None else made


def with_tokens(diagram: Diagram, vertices: Sequence[Vertex], firings: Sequence[Firing]) -> Diagram:
    """An unfolded diagram with these firings lit: green where a node ran, red where it passed on death."""
    number = {vertex: k for k, vertex in enumerate(vertices)}
    styles = {}
    for firing in sorted(firings, key=lambda each: not each.dead):
        colour = DEAD if firing.dead else LIVE
        styles[str(number[firing.vertex])] = {"fillcolor": colour, "fontcolor": "white"}
    return diagram.restyled(styles)


def token_table(firings: Sequence[Firing]) -> pd.DataFrame:
    rows = [(f.vertex.name, _tag(f.tag), _tokens(f.inputs), _tokens(f.outputs)) for f in firings]
    table = pd.DataFrame(rows, columns=["node", "tag", "takes", "gives"])
    return table.set_index("node").rename_axis(index=None, columns="node")  # one row of headings


def _tag(tag: Tag) -> str:
    return " / ".join(f"{loop} {iteration}" for loop, iteration in tag) or "top"


def _tokens(tokens: Sequence[Any]) -> str:
    def text(token: Any) -> str:
        if isinstance(token, torch.Tensor):
            return text(token.item()) if token.numel() == 1 else f"tensor{list(token.shape)}"
        if token is None or isinstance(token, tuple):
            depth = 0
            while token:
                token, depth = token[0], depth + 1
            return f"stack of {depth}"
        return f"{token:g}" if isinstance(token, float) else repr(token)

    return ", ".join(map(text, tokens))
