"""The log of firings, and its pictures."""

import pytest
import torch

from mlsys_kit import controlflow as cf
from mlsys_kit.views.controlflow_graph import draw_graph
from mlsys_kit.workloads import loops


@cf.function
def grow(v, a):
    return cf.while_loop(lambda v: v < 100, lambda v: (v * a,), (v,))[0]


def test_each_node_fires_once_for_each_tag():
    firings = grow.graph(torch.tensor(20.0), torch.tensor(3.0)).firings()
    assert len({(firing.vertex, firing.tag) for firing in firings}) == len(firings)
    products = [(f.tag, None if f.dead else f.outputs[0].item()) for f in firings if f.vertex.name == "mul"]
    assert products == [((("while", 0),), 60), ((("while", 1),), 180), ((("while", 2),), None)]
    assert {f.vertex.kind for f in firings} >= {"Switch", "Merge", "Enter", "Exit", "NextIteration"}


@pytest.mark.parametrize("limit", [1, 2, 3])
def test_iterations_overlap_up_to_the_limit(limit):
    def chain(x):
        for _ in range(20):
            x = x.sin()
        return x

    function = cf.function(lambda xs: cf.map_fn(chain, xs), executor="dataflow", parallel_iterations=limit)
    function(torch.ones(9))
    assert function.explain().iterations_in_flight == limit
    firings = [firing for firing in function.graph(torch.ones(9)).firings(limit) if firing.tag]
    assert max(len({f.tag for f in firings if f.wave == each.wave}) for each in firings) == limit


def test_graphs_draw_themselves_and_large_ones_fold():
    small = grow.graph(torch.tensor(2.0), torch.tensor(3.0))
    assert small._repr_png_().startswith(b"\x89PNG") and ">mul<" in draw_graph(small)._repr_svg_()
    work = loops.workload("experts", width=4, length=2)
    large = cf.function(work.function).graph(*work.arguments).backward
    assert draw_graph(large)._repr_svg_().count('class="node"') < 20 < len(large.vertices) / 5
