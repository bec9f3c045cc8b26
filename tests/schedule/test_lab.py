"""Lab 3's exercises take any right answer, and its figures say what the trials say."""

import math

import pandas as pd

from mlsys_kit.experiments import schedule as experiments
from mlsys_kit.lab.schedule import exercises, explorers


def test_the_convolution_may_name_its_inputs_in_either_order():
    assert (
        exercises.convolution.check(lambda: "Y[a, b] = max(sum(W[a, c, j] * I[c, 3*j + 2*b]), 0)").status
        == "passed"
    )


def test_the_picture_has_the_blocks_that_the_terms_count_and_a_refusal_names_its_cause():
    explorer = explorers.tiles("cpu")
    for name, value in {"name": "H100", "rows": 256, "columns": 128, "depth": 64}.items():
        explorer.controls[name].value = value
    _, waves, terms = explorer.parts[0].axes
    assert waves.get_title("left") == "32 blocks in 1 wave"
    assert math.prod(bar.get_height() for bar in terms.patches) <= 32 / 132
    explorer.controls["depth"].value = 128
    assert "no step deeper than 64" in explorer.parts[0]
    explorer.controls["depth"].value, explorer.controls["columns"].value = 64, 256
    assert "too few registers" in explorer.parts[0]


def test_the_race_is_read_off_the_curves():
    curves = pd.DataFrame(
        [("model", 0, 1.0, 0.9), ("model", 0, 2.0, 0.96), ("model", 0, 3.0, 1.0)]
        + [
            ("genetic", 0, second, share)
            for second, share in [(1.5, 0.5), (2.5, 0.8), (9.0, 0.95), (20.0, 1.0)]
        ],
        columns=["method", "seed", "search_s", "share_of_best"],
    ).assign(operator="product", origin="simulated: by hand")
    raced = experiments.race(curves, top_k=2).set_index("method").drop(columns=["operator", "origin"])
    assert raced.to_dict("index") == {
        "model": {"good_enough_s": 2.0, "stops_s": 2.0, "at_equal_time": 0.96, "at_the_end": 0.96},
        "genetic": {"good_enough_s": 9.0, "stops_s": 20.0, "at_equal_time": 0.5, "at_the_end": 1.0},
    }
