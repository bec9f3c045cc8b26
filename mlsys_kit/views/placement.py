"""Pictures of placements: a step's timeline, the graph coloured by device, and the experiments' tables."""

import collections
from collections.abc import Mapping

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from mlsys_kit import placement
from mlsys_kit.hardware import origin
from mlsys_kit.placement import Placement, Problem
from mlsys_kit.views.diagrams import Diagram, literal, new_graph
from mlsys_kit.views.figures import COLOURS, GREY, Chart, bars, boxes, chart, legend, lines, title

MAX_DRAWN_OPS = 400  # beyond this Graphviz is slow and its picture unreadable
MAX_LABELLED_OPS = 16
LETTERS_ACROSS = 75  # how many fit in the width of a timeline
MAX_MODULE_ROWS = 24
PIXELS = 1200  # across a timeline that is saved for print
# The colour of each part of a device's lane, and its top and height.
BANDS = {
    "forward": (COLOURS[5], -0.3, 0.44),
    "backward": (COLOURS[0], -0.3, 0.44),
    "transfer": (GREY, 0.16, 0.14),
    "critical path": (COLOURS[3], -0.41, 0.09),
}


def timeline(problem: Problem, devices: Mapping[str, str]) -> Chart:
    """One simulated step. A device's lane shows its ops, what it sends, and its part of the critical path."""
    table, names = placement.simulate(problem, devices), problem.cluster.names
    table = table.assign(lane=table["device"].map({name: lane for lane, name in enumerate(names)}))
    figure, (panel,) = chart(problem.simulated_origin, height_in=1.5 + 0.45 * len(names), fast=True)
    figure.subplots_adjust(left=0.03 + 0.011 * max(map(len, names)), right=0.82)
    step_ms, is_small = table["end_ms"].max(), len(problem.ops) <= MAX_LABELLED_OPS
    parts = {**dict(list(table.groupby("activity"))), "critical path": table[table["critical"]]}
    pixel_ms = (step_ms or 1) / PIXELS
    for label in filter(parts.__contains__, BANDS):
        rows, (colour, top, height) = parts[label], BANDS[label]
        starts, ends = (rows[["start_ms", "end_ms"]].to_numpy(float).T / pixel_ms).round() * pixel_ms
        seen = starts < ends  # so a lane has at most a box for each pixel, however large the graph
        style: dict = {"facecolors": colour, "linewidths": float(is_small), "label": label}
        boxes(panel, starts[seen], ends[seen], rows["lane"].to_numpy()[seen] + top, height, **style)
    for row in table[table["activity"] == "forward"].itertuples() if is_small else ():
        if row.end_ms - row.start_ms > step_ms * len(row.op) / LETTERS_ACROSS:
            middle = (row.start_ms + row.end_ms) / 2, row.lane - 0.07
            panel.annotate(row.op, middle, ha="center", va="center", fontsize=9, parse_math=False)
    panel.set_yticks(range(len(names)), names, parse_math=False)
    panel.set(xlim=(0, step_ms or 1), ylim=(len(names) - 0.5, -0.55), xlabel="time (ms)")
    legend(panel)
    title(panel, f"One step takes {step_ms:.4g} ms")
    return figure


def graph(problem: Problem, devices: Mapping[str, str] | None = None) -> Diagram:
    """The ops that take time, coloured by device. A large circle is a slow op; hover for its name."""
    work_ms = _work_ms(problem)
    if len(work_ms) > MAX_DRAWN_OPS:
        raise ValueError(
            f"{len(work_ms)} ops are more than the {MAX_DRAWN_OPS} that are drawn. Use `modules`."
        )
    drawing, slowest_ms = new_graph(rankdir="LR", size="9,5"), max(work_ms.values(), default=1)
    number = {op.name: index for index, op in enumerate(problem.ops)}
    for name, time_ms in work_ms.items():
        look = {"label": literal(f"{name}\n{time_ms:.3g} ms")}
        if len(work_ms) > MAX_LABELLED_OPS:
            width = f"{0.12 + 0.3 * (time_ms / slowest_ms) ** 0.5:.2f}"
            look = {"label": "", "shape": "circle", "style": "filled", "width": width, "height": width}
        drawing.add_node(number[name], tooltip=literal(f"{name}: {time_ms:.3g} ms"), **look)
    reads = collections.defaultdict(list)
    for edge in problem.edges:
        reads[edge.target].append(edge.source)
    feeds: dict[str, set[str]] = {}  # for each op, the drawn ops that stand for it
    for op in (problem.ops[index] for index in problem.tables.listed):
        sources = {drawn for source in reads[op.name] for drawn in feeds[source]}
        feeds[op.name] = {op.name} if op.name in work_ms else sources
        if op.name in work_ms:
            drawing.add_edges_from(sorted((number[source], number[op.name]) for source in sources))
    diagram = Diagram.of(drawing)
    return diagram if devices is None else recoloured(diagram, problem, devices)


def recoloured(diagram: Diagram, problem: Problem, devices: Mapping[str, str]) -> Diagram:
    """The layout that `graph` made, for another placement."""
    colours = _colours(problem)
    return diagram.restyled(
        {str(index): {"fillcolor": colours[devices[op.name]] + "B0"} for index, op in enumerate(problem.ops)}
    )


def modules(problem: Problem, devices: Mapping[str, str]) -> Chart:
    """For a graph of any size: a row for each module, with its ops in order, as wide as they are slow."""
    work_ms, colours = _work_ms(problem), _colours(problem)
    paths = {name: name.partition("#")[0].split(".")[:-1] for name in work_ms}
    for depth in (3, 2, 1, 0):
        rows: dict[str, list[str]] = collections.defaultdict(list)
        for name, path in paths.items():
            rows[".".join(path[:depth]) or "(model)"].append(name)
        if len(rows) <= MAX_MODULE_ROWS:
            break
    figure, (panel,) = chart(problem.origin, height_in=1.5 + 0.22 * len(rows))
    for row, names in enumerate(rows.values()):
        widths = pd.Series([work_ms[name] for name in names])
        spans = list(zip(widths.cumsum() - widths, widths, strict=True))
        fill = [colours[devices[name]] for name in names]
        panel.broken_barh(spans, (row - 0.4, 0.8), facecolors=fill, edgecolor="white", linewidth=0.1)
    panel.set_yticks(range(len(rows)), list(rows), parse_math=False)
    panel.set(xlabel="work (ms)", xlim=(0, None), ylim=(len(rows) - 0.4, -0.6))
    keys = [Patch(color=colour, label=name) for name, colour in colours.items()]
    legend(panel, handles=keys)
    title(panel, "Where each module's ops run")
    return figure


def trials(problem: Problem, found: Placement) -> Chart:
    """What each method of a search reached. One that found nothing that fits is left out."""
    table = pd.DataFrame(map(vars, found.trials)).dropna(subset="cost_ms")
    figure, (panel,) = chart(problem.simulated_origin, height_in=1.3 + 0.2 * len(table), fast=True)
    figure.subplots_adjust(left=0.14, right=0.82)
    bars(panel, table, "method", "cost_ms")
    for bar, method in zip(panel.patches, table["method"], strict=True):
        bar.set_color(COLOURS[5] if method == found.method else GREY)
    panel.set_xlabel("step (ms)" if problem.objective == "step" else "busiest device (ms)")
    _mark(panel, max(placement.lower_bounds(problem)), "lower bound", vertical=True)
    legend(panel)
    title(panel, f"{found.method} wins")
    return figure


def training(problem: Problem, history: pd.DataFrame, evaluations: int) -> Chart:
    """One search's learning curve, on axes that stay still while it grows."""
    figure, (panel,) = chart(problem.simulated_origin, height_in=2.9, fast=True)
    panel.plot(history["evaluations"], history["median_ms"], color=COLOURS[5], label="median of a batch")
    panel.plot(history["evaluations"], history["best_ms"], color=COLOURS[0], label="best so far")
    if problem.expert:
        _mark(panel, placement.evaluate(problem, problem.expert), "expert")
    panel.set(xlim=(0, evaluations), ylim=(0, None), xlabel="placements tried", ylabel="step (ms)")
    figure.subplots_adjust(right=0.95)
    legend(panel, "lower left", ncols=3)
    title(panel, f"Best so far: {history['best_ms'].min():.4g} ms")
    return figure


def comparison(table: pd.DataFrame, published: pd.DataFrame | None = None) -> Chart:
    """`experiments.comparison`, and beside it RL's gain over the expert, with the paper's if it is given."""
    learned = table.query("method == 'RL'")
    gains = learned.rename(columns={"percent_below_expert": "value"})
    if published is not None:
        gains = pd.concat([gains, published.assign(model="the paper's\nNMT, at best")])
    figure, (left, right) = chart(
        table["origin"], gains["origin"], width_in=10, height_in=1.4 + 0.95 * len(learned)
    )
    bars(left, table, "model", "step_ms", by="method")
    bars(right, gains, "model", "value")
    for bar in right.patches[len(learned) :]:
        bar.set_color(GREY)
    right.set_xlabel("% less time than the expert")
    title(left, "A training step on 4 GPUs (reconstruction)")
    title(right, "What RL gains")
    return figure


def learning(table: pd.DataFrame) -> Chart:
    """`experiments.learning`: the median over its seeds."""
    figure, (panel,) = chart(table["origin"], height_in=3.6)
    curves = table.groupby(["method", "evaluations"], sort=False, as_index=False)["best_ms"].median()
    lines(panel, curves, "evaluations", "best_ms", by="method", marker="")
    _mark(panel, table["expert_ms"].iloc[0], "expert")
    panel.set(xlabel="placements tried", ylabel="best step so far (ms)", ylim=(0, None))
    legend(panel)
    title(panel, "Learning to place NMT")
    return figure


def measured_reward(table: pd.DataFrame) -> Chart:
    """`experiments.measured_reward` or `on_the_clock`: each placement's time, beside the simulator's."""
    times = table.rename(columns={"measured_ms": "measured", "simulated_ms": "simulated"})
    times = times.melt("method", ["measured", "simulated"], "by", "step_ms").dropna()
    origins = [*table["origin"], origin.simulated("from the measured cost of each op")]
    figure, (panel,) = chart(origins, height_in=1.5 + 0.4 * len(table))
    bars(panel, times.astype({"step_ms": float}), "method", "step_ms", by="by")
    title(panel, "One step on this machine")
    return figure


def _mark(panel: Axes, time_ms: float, label: str, vertical: bool = False) -> None:
    (panel.axvline if vertical else panel.axhline)(time_ms, color="#555555", ls="--", lw=1, label=label)


def _colours(problem: Problem) -> dict[str, str]:
    return {name: COLOURS[index % len(COLOURS)] for index, name in enumerate(problem.cluster.names)}


def _work_ms(problem: Problem) -> dict[str, float]:
    """The ops that take time, in running order, each on its fastest device."""
    t = problem.tables
    times_ms = (t.forward_ms + t.backward_ms).min(1).tolist()
    return {problem.ops[index].name: ms for index, ms in zip(t.listed, times_ms, strict=True) if ms}
