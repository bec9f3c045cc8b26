from mlsys_kit import placement
from mlsys_kit.experiments import placement as experiments
from mlsys_kit.lab.placement import explorers
from mlsys_kit.placement import Cluster, Device, Edge, Op, Problem
from mlsys_kit.views import placement as views
from mlsys_kit.workloads import step_graphs


def test_the_tiny_case_has_the_times_that_the_lab_states():
    diamond = step_graphs.diamond()
    moved = [diamond.by_module({"": "gpu:0", op: "gpu:1"}) for op in ("right", "left")]
    assert [placement.evaluate(diamond, devices) for devices in moved] == [7, 8]
    assert experiments.search(diamond, evaluations=500).cost_ms == 7


def test_the_comparison_is_against_the_expert_and_above_the_bound():
    table = experiments.comparison(quick=True, models=["short NMT-2"]).set_index("method")
    times_ms = table["step_ms"]
    assert times_ms["lower bound"] == times_ms.min() and times_ms["auto"] <= times_ms["expert"]
    assert table["percent_below_expert"]["expert"] == 0 > table["percent_below_expert"]["one device"]
    assert table["origin"].str.startswith("simulated").all()


def test_the_machine_explorer_explains_what_does_not_fit():
    explorer = explorers.what_if(step_graphs.described("short NMT-2"))
    explorer.controls["memory_gb"].value = 1.5
    assert "Out of memory: single" in explorer.parts[-1]
    explorer.controls["memory_gb"].value, explorer.controls["gpus"].value = 1, 1
    assert "short" in explorer.parts[0]


def test_names_stay_text_in_pictures():
    names = "<b>$\\frac$", "a&b.$\\x$.op"
    cluster = Cluster((Device("$\\bad$"), Device("<i>")))
    problem = Problem(tuple(Op(name, 1) for name in names), (Edge(*names, 1),), cluster)
    devices = dict(zip(names, cluster.names, strict=True))
    svg = views.graph(problem, devices)._repr_svg_()
    assert "&lt;b&gt;" in svg and "<b>" not in svg
    for picture in (views.timeline, views.modules):
        assert picture(problem, devices)._repr_png_().startswith(b"\x89PNG")


def test_a_learning_curve_never_rises():
    curve = experiments.history(experiments.search(step_graphs.diamond(), "rl", evaluations=200))
    assert curve["best_ms"].is_monotonic_decreasing and curve["evaluations"].iloc[-1] == 200
