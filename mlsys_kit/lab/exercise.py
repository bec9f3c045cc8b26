"""The one exercise checker: a student's function against what is right, on several seeded inputs."""

import copy
import html
import inspect
import itertools
import math
import random
import re
import reprlib
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

Answer = Callable[..., Any]

_short = reprlib.Repr()
_short.maxother = _short.maxstring = 400
_short.maxlist = _short.maxtuple = _short.maxdict = _short.maxset = 12


def same(got: Any, expected: Any) -> bool:
    """Equal, allowing for rounding in floats and tensors, also inside tuples, lists and dicts."""
    if isinstance(expected, tuple | list):
        return isinstance(got, tuple | list) and len(got) == len(expected) and all(map(same, got, expected))
    if isinstance(expected, dict):
        alike = isinstance(got, dict) and got.keys() == expected.keys()
        return alike and all(same(got[key], expected[key]) for key in expected)
    if isinstance(expected, float) or hasattr(expected, "shape"):
        import torch

        try:
            ours, theirs = (torch.as_tensor(value, dtype=torch.float64) for value in (expected, got))
        except (TypeError, ValueError, OverflowError, RuntimeError):
            return False
        return ours.shape == theirs.shape and torch.allclose(theirs, ours, 1e-4, 1e-6, equal_nan=True)
    try:
        return bool(got == expected)
    except (ValueError, RuntimeError):  # an array, where one value was wanted
        return False


@dataclass(frozen=True)
class Verdict:
    status: Literal["passed", "failed", "not attempted"]
    message: str
    hints: Sequence[str] = ()

    def __repr__(self) -> str:
        return f"{self.status}: {self.message}"

    def _repr_html_(self) -> str:
        colour = {"passed": "#009E73", "failed": "#D55E00", "not attempted": "#999999"}[self.status]
        hints = ""
        for number, hint in reversed(list(enumerate(self.hints, 1))):  # each hint hides the next
            hints = f"<details><summary>Hint {number}</summary>{_as_html(hint)}{hints}</details>"
        return (
            f'<div style="border-left:4px solid {colour};padding:4px 10px;white-space:pre-wrap">'
            f"<b>{self.status.capitalize()}.</b> {_as_html(self.message)}{hints}</div>"
        )


@dataclass(frozen=True)
class Exercise:
    """`inputs(rng)` makes one tuple of arguments, and `expected(*arguments)` is what they should give.

    `mistakes` maps an explanation to a wrong answer that students often give. `run(answer, *arguments)`
    gets the result to compare, for exercises that do more with an answer than call it.
    """

    inputs: Callable[[random.Random], tuple[Any, ...]]
    expected: Answer
    hints: Sequence[str]
    mistakes: Mapping[str, Answer] = field(default_factory=dict)
    run: Callable[..., Any] = lambda answer, *arguments: answer(*arguments)
    trials: int = 20

    def check(self, answer: Answer, seed: int = 0) -> Verdict:
        """Never raises for a wrong answer, so Run All passes on an untouched lab."""
        cases = self._cases(random.Random(seed))
        results = []
        for case in cases:
            try:
                results.append(self.run(answer, *copy.deepcopy(case)))
            except (Exception, SystemExit) as error:
                if isinstance(error, NotImplementedError) and not error.args:  # torch's own give a reason
                    return Verdict("not attempted", "Replace the `raise` with your code.", self.hints)
                raised = (
                    f"On {_arguments(case, answer, self.expected)} it raised {type(error).__name__}: {error}"
                )
                return Verdict("failed", raised + _where(error, answer), self.hints)
        for case, got in zip(cases, results, strict=True):
            expected = self.expected(*copy.deepcopy(case))
            if not same(got, expected):
                given = _arguments(case, answer, self.expected)
                found = f"On {given} it gave {_show(got)}, not {_show(expected)}."
                causes = ["Is a `return` missing?"] if got is None else self._diagnose(cases, results)
                return Verdict("failed", "\n".join([found, *causes]), self.hints)
        return Verdict("passed", f"Right on all {len(cases)} inputs.")

    def _cases(self, rng: random.Random) -> list[tuple[Any, ...]]:
        """`trials` inputs, and one more for each known mistake that would get past them by luck."""
        cases = [self.inputs(rng) for _ in range(self.trials)]
        for mistake in self.mistakes.values():
            for case in itertools.chain(cases, (self.inputs(rng) for _ in range(20 * self.trials))):
                if not same(self.run(mistake, *copy.deepcopy(case)), self.expected(*copy.deepcopy(case))):
                    cases += [] if any(case is known for known in cases) else [case]
                    break
        return cases

    def _diagnose(self, cases: list[tuple[Any, ...]], results: list[Any]) -> list[str]:
        """The explanations of the known mistakes that behave just as the student's answer does."""
        return [
            explanation
            for explanation, mistake in self.mistakes.items()
            if same(results, [self.run(mistake, *copy.deepcopy(case)) for case in cases])
        ]


def _as_html(text: str) -> str:
    return re.sub(r"`([^`\n]+)`", r"<code>\1</code>", html.escape(text))


def _arguments(case: tuple[Any, ...], *functions: Answer) -> str:
    """Named as the first function that takes just these names them. A large tensor is given by its shape."""
    shapes = [list(getattr(value, "shape", ())) for value in case]
    shown = [
        f"a tensor of shape {shape}" if math.prod(shape) > 16 else _show(value)
        for value, shape in zip(case, shapes, strict=True)
    ]
    for names in map(_parameters, functions):
        if len(names) == len(case):
            return f"({', '.join(map('{}={}'.format, names, shown))})"
    return f"({', '.join(shown)})"


def _parameters(function: Answer) -> list[str]:
    if not inspect.isfunction(function):
        return []
    return list(function.__code__.co_varnames[: function.__code__.co_argcount])


def _show(value: Any) -> str:
    return re.sub(r"\n *", " ", _short.repr(value))


def _where(error: BaseException, answer: Answer) -> str:
    """The last line of the answer's own cell that ran, since a verdict shows no traceback."""
    cell = getattr(answer, "__code__", None)
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.line for frame in frames if cell and frame.filename == cell.co_filename and frame.line]
    return f"\nThe line was: {lines[-1]}" if lines else ""
