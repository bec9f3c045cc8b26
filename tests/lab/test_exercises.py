"""The checker itself, and what it says to the known mistakes of every lab."""

import importlib
import math

import numpy as np
import pytest
import torch

from mlsys_kit.lab.exercise import Exercise, same
from mlsys_kit.lab.sources import sources, tasks

TASKS = {f"{source.stem}-{task.exercise}": task for source in sources() for task in tasks(source)}

total = Exercise(
    inputs=lambda rng: ([rng.randint(1, 9) for _ in range(3)],),
    expected=sum,
    hints=["Is `a < b`?", "Add them."],
    mistakes={"That is the largest.": max, "That is the smallest.": min},
)


@pytest.mark.parametrize("name", TASKS)
def test_each_known_mistake_fails_with_its_own_explanation_alone(name):
    exercise = getattr(importlib.import_module(TASKS[name].module), TASKS[name].exercise)
    assert exercise.hints and exercise.mistakes
    for explanation, mistake in exercise.mistakes.items():
        for seed in (0, 1):
            verdict = exercise.check(mistake, seed)
            assert (verdict.status, verdict.message.splitlines()[1:]) == ("failed", [explanation])


def raising(error):
    def answer(_values):
        raise error

    return answer


@pytest.mark.parametrize(
    ("answer", "status", "message"),
    [
        (lambda values: values[0] + values[1] + values[2], "passed", "all 20 inputs"),
        (lambda values: sum(values.pop() for _ in "abc"), "passed", ""),  # it changes only its own copy
        (raising(NotImplementedError), "not attempted", "your code"),
        (raising(NotImplementedError("no such kernel")), "failed", "no such kernel"),
        (raising(SystemExit), "failed", "SystemExit: \nThe line was: raise error"),
        (lambda values: None, "failed", "Is a `return` missing?"),
        (lambda values: sorted(values)[-1], "failed", "That is the largest."),
        (np.array, "failed", "it gave array("),
    ],
)
def test_verdicts(answer, status, message):
    verdict = total.check(answer)
    assert verdict.status == status and message in verdict.message


def test_a_large_input_is_shown_by_its_shape():
    exercise = Exercise(lambda rng: (torch.ones(9, 9), torch.ones(2, 1)), lambda *_: 1, [])
    shown = "On (a tensor of shape [9, 9], tensor([[1.], [1.]])) it gave 2, not 1."
    assert exercise.check(lambda *_: 2).message == shown


def test_inputs_have_the_students_names_or_else_the_exercises():
    exercise = Exercise(lambda rng: (6, 3), lambda top, bottom: 2, [])
    assert exercise.check(lambda a, b: 0).message == "On (a=6, b=3) it gave 0, not 2."
    assert exercise.check(lambda a: 0).message.startswith("On (top=6, bottom=3) it raised TypeError")


def test_an_interrupt_is_not_a_wrong_answer():
    with pytest.raises(KeyboardInterrupt):
        total.check(raising(KeyboardInterrupt))


def test_a_seed_fixes_the_inputs():
    def inputs(seed):
        seen = []
        total.check(seen.append, seed)
        return seen

    assert inputs(1) == inputs(1) != inputs(2)


def test_no_seed_is_lucky_for_a_known_mistake():
    rare = Exercise(lambda rng: (rng.randint(-1, 8),), abs, [], {"Mind the sign.": int}, trials=5)
    assert {rare.check(int, seed).status for seed in range(30)} == {"failed"}


def test_hints_unfold_one_at_a_time_and_text_stays_text():
    page = total.check(lambda _: "<script>")._repr_html_()
    assert "<script>" not in page
    assert "Hint 1</summary>Is <code>a &lt; b</code>?<details><summary>Hint 2</summary>Add them." in page
    assert "Hint" not in total.check(sum)._repr_html_()


@pytest.mark.parametrize(
    ("got", "expected", "alike"),
    [
        (0.1 + 0.2, 0.3, True),
        (0.301, 0.3, False),
        (math.inf, math.inf, True),
        ([1, {"a": 2}], (1, {"a": 2.0}), True),
        ((1,), (1, 2), False),
        ({"a": 1}, {"b": 1}, False),
        (torch.ones(2, requires_grad=True), np.ones(2), True),
        (torch.ones(1, 2), torch.ones(2), False),
        (torch.ones(2), 1, False),
        ("1", 1.0, False),
        (10**400, 1.0, False),
        (None, torch.ones(2), False),
    ],
)
def test_same(got, expected, alike):
    assert same(got, expected) is alike
