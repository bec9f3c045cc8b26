"""Lift one answer out of a student's notebook, and check it. This runs the student's code.

Only the statements that the answer depends on are run: its definition, and the imports, helpers and
constants that it reaches. So a lab's experiments cost nothing, and the check line and prints have no say.
"""

import ast
import dis
import importlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any

from IPython.core.inputtransformer2 import TransformerManager

from mlsys_kit.lab.exercise import Verdict
from mlsys_kit.lab.sources import Task

_WRAPPING_MAGIC = re.compile(r"\A\s*%%(time|capture)\b.*")
_CHECKER = re.compile(r"mlsys_kit\.lab\b.*exercise")


@dataclass(frozen=True)
class Statement:
    """One top-level statement, with the global names that it sets and that it or its functions read."""

    node: ast.stmt
    code: CodeType
    sets: frozenset[str]
    reads: frozenset[str]


def defines(cell: str, function: str) -> bool:
    """By its text, so that a cell with a syntax error counts too."""
    return bool(re.search(rf"^[ \t]*def +{function}\b|^{function} *= *lambda\b", cell, re.MULTILINE))


def check(cells: Sequence[str], task: Task, seeds: Sequence[int]) -> Verdict:
    """The verdict on the function as Run All would leave it where it is last defined or checked."""
    name = task.function
    defining = [index for index, cell in enumerate(cells) if defines(cell, name)]
    if not defining:
        return Verdict("not attempted", f"There is no function called {name}.")
    checking = [index for index, cell in enumerate(cells) if re.search(rf"\.check\({name}\b", cell)]
    statements: list[Statement] = []
    for index, cell in enumerate(cells[: max(defining + checking) + 1]):
        try:
            statements += _statements(cell)
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            if index == defining[-1]:
                return Verdict("failed", f"Its cell has a {type(error).__name__}: {error}")

    needed = _needed(statements, name)
    if any(_CHECKER.search(ast.unparse(statement.node)) for statement in needed):
        return Verdict("failed", "It uses the lab's own checker or answers.")
    namespace: dict[str, Any] = {"__name__": "__main__", "display": print}
    trouble = ""
    for statement in needed:
        try:
            exec(statement.code, namespace)
        except Exception as error:  # as in a notebook, the later cells can still be run
            trouble = f"\nBefore that, its set-up raised {type(error).__name__}: {error}"
    if name not in namespace:
        return Verdict("failed", f"{name} was never defined.{trouble}")

    exercise = getattr(importlib.import_module(task.module), task.exercise)
    for seed in seeds:
        verdict = exercise.check(namespace[name], seed)
        if verdict.status != "passed":
            return Verdict(verdict.status, verdict.message + trouble)
    return verdict


def _statements(cell: str) -> list[Statement]:
    python = TransformerManager().transform_cell(_WRAPPING_MAGIC.sub("", cell.replace("\r\n", "\n")))
    statements = []
    for node in ast.parse(python, "cell").body:
        code = compile(ast.Module([node], []), "cell", "exec")
        sets = {step.argval for step in dis.get_instructions(code) if step.opname == "STORE_NAME"}
        sets |= set(_names(code, "STORE_GLOBAL"))
        reads = frozenset(_names(code, "LOAD_NAME", "LOAD_GLOBAL"))
        statements.append(Statement(node, code, frozenset(sets), reads))
    return statements


def _names(code: CodeType, *operations: str) -> Iterator[str]:
    """The compiler has already told globals from locals, so the bytecode is the place to ask."""
    yield from (step.argval for step in dis.get_instructions(code) if step.opname in operations)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner, *operations)


def _needed(statements: list[Statement], name: str) -> list[Statement]:
    """Those that set a name which the answer reaches, or that may change a value which it reaches."""
    defined = {each for s in statements for each in _defined(s.node)}
    variables = {each for s in statements for each in s.sets} - defined - {name}
    wanted: set[str] = {name}
    changers: set[str] = set()  # the wanted variables, and the other functions that touch them
    while True:
        touching = [s for s in statements if (s.reads | s.sets) & changers]
        helpers = [s for s in touching if isinstance(s.node, ast.FunctionDef | ast.ClassDef)]
        running = [s for s in touching if s not in helpers and "exercises" not in s.reads]
        needed = [s for s in statements if s.sets & wanted or s in running or _imports_all(s.node)]
        more = wanted.union(*(s.reads for s in needed))
        changing = (more & variables).union(*(s.sets for s in helpers)) - {name}
        if (more, changing) == (wanted, changers):
            return needed
        wanted, changers = more, changing


def _defined(node: ast.stmt) -> list[str]:
    """The names of a function, a class or imports. Using such a thing does not change it."""
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return [node.name]
    aliases = [each for each in ast.walk(node) if isinstance(each, ast.alias)]
    return [alias.asname or alias.name.partition(".")[0] for alias in aliases]


def _imports_all(node: ast.stmt) -> bool:
    return isinstance(node, ast.ImportFrom) and node.names[0].name == "*"
