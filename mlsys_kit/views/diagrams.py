"""Graphs as pictures: laid out once, then recoloured as often as a slider moves."""

import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import pygraphviz

Restyling = Mapping[str, Mapping[str, str]]


def new_graph(**attributes: str) -> pygraphviz.AGraph:
    """An empty directed graph in the kit's style."""
    _load_fonts()
    graph = pygraphviz.AGraph(directed=True, strict=False)
    graph.graph_attr.update({"fontname": "Helvetica", "fontsize": "11", "nodesep": "0.2", "ranksep": "0.25"})
    graph.graph_attr.update(attributes)
    graph.node_attr.update(fontname="Helvetica", fontsize="11", shape="box", height="0.3", margin="0.1,0.04")
    graph.node_attr.update(style="filled,rounded", fillcolor="white", color="#555555", penwidth="1")
    graph.edge_attr.update(fontname="Helvetica", fontsize="9", color="#777777", arrowsize="0.6", penwidth="1")
    return graph


@functools.cache
def _load_fonts() -> None:
    """Graphviz's own old Fontconfig warns about a newer system's settings, in red under a student's cell."""
    stderr = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        pygraphviz.AGraph(string="graph { a }").draw(format="dot", prog="dot")
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)


def literal(text: str) -> str:
    """A label that shows as written. Graphviz reads backslashes and entities, and `<...>` as HTML."""
    return text.replace("\\", "\\\\").replace("&", "&amp;").replace("<", "&lt;").replace("\n", "\\n")


@dataclass(frozen=True)
class Diagram:
    """A laid-out graph that shows itself in a notebook."""

    placed_dot: str
    restyling: Restyling = field(default_factory=dict)

    @staticmethod
    def of(graph: pygraphviz.AGraph) -> "Diagram":
        return Diagram(graph.draw(format="dot", prog="dot").decode())

    def restyled(self, restyling: Restyling) -> "Diagram":
        """The same layout with other attributes, given by node name or by an edge's `id`."""
        return replace(self, restyling=restyling)

    def _render(self, kind: str) -> bytes:
        graph = pygraphviz.AGraph(string=self.placed_dot)
        for node in graph.nodes():
            node.attr.update(self.restyling.get(node, {}))
        for edge in graph.edges():
            edge.attr.update(self.restyling.get(edge.attr["id"], {}))
        return graph.draw(format=kind, prog="nop2")

    def _repr_svg_(self) -> str:
        document = self._render("svg").decode()
        return document[document.index("<svg") :].replace(
            "<svg", '<svg style="max-width:100%;height:auto"', 1
        )

    def _repr_png_(self) -> bytes:
        return self._render("png")
