import base64
import gc
import weakref

import pandas as pd
import pytest

from mlsys_kit.hardware import origin
from mlsys_kit.lab.explorer import Explorer, choice, slider, toggle
from mlsys_kit.views.figures import chart

VIEW = "application/vnd.jupyter.widget-view+json"


def test_each_control_redraws():
    controls = {"a": slider("a", [1, 2, 4], 2), "b": choice("b", ["x", "y"]), "c": toggle("c")}
    explorer = Explorer(lambda a, b, c: f"{a} {b} {c}", controls)
    shown = [explorer.parts]
    for name, value in {"a": 4, "b": "y", "c": True}.items():
        controls[name].value = value
        shown.append(explorer.parts)
    assert shown == [["2 x False"], ["4 x False"], ["4 y False"], ["4 y True"]]
    assert "4 y True" in explorer.picture.value


def test_slow_work_waits_for_its_button_and_shows_progress():
    def draw(n, progress):
        progress(0.5, "half")
        during.append((controls["n"].value, n))
        return f"all of {n}"

    during, controls = [], {"n": slider("n", [1, 2])}
    explorer = Explorer(draw, controls, button="Run")
    shown = []
    explorer.picture.observe(lambda _: shown.append((explorer.bar.value, explorer.parts)), "value")
    controls["n"].value = 2
    assert (explorer.bar.value, len(during)) == (0, 1)
    explorer.button.click()
    assert shown == [(0.5, ["half"]), (1, ["all of 2"])]


def test_an_error_is_shown_and_raised_and_the_next_move_recovers():
    explorer = Explorer(lambda n: str(6 // n), {"n": slider("n", [1, 0, 2])})
    with pytest.raises(ZeroDivisionError):
        explorer.controls["n"].value = 0
    assert "ZeroDivisionError" in explorer.picture.value
    explorer.controls["n"].value = 2
    assert explorer.parts == ["3"]


def test_old_charts_are_freed_and_the_collector_is_left_on():
    def draw(n):
        figure, _ = chart(origin.simulated(str(6 // n)))
        drawn.append(weakref.ref(figure))
        return figure

    drawn = []
    explorer = Explorer(draw, {"n": slider("n", [1, 2, 3, 0])})
    for n in (2, 3):
        explorer.controls["n"].value = n
    assert drawn[1]() is None and drawn[2]() is explorer.parts[0]
    with pytest.raises(ZeroDivisionError):
        explorer.controls["n"].value = 0
    assert gc.isenabled()


def test_text_stays_text_and_is_its_own_still():
    explorer = Explorer(lambda: ["<script>", pd.DataFrame({"a": ["<script>"]})], {})
    bundle = explorer._repr_mimebundle_()
    assert "<script>" not in bundle["text/html"] and bundle["text/html"].count("&lt;script&gt;") == 2
    assert bundle[VIEW]["model_id"] == explorer.widget.model_id


def test_the_first_chart_is_the_still():
    explorer = Explorer(lambda: ["a caption", chart(origin.simulated("by hand"))[0]], {})
    assert base64.b64decode(explorer._repr_mimebundle_()["image/png"]).startswith(b"\x89PNG")
    assert "data:image/png" in explorer.picture.value
