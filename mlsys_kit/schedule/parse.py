"""Text to statements. Python's parser reads the text, and nothing ever evaluates it."""

import ast
import math
from dataclasses import replace

from mlsys_kit.schedule.expressions import (
    Affine,
    Expr,
    ExpressionError,
    Place,
    Read,
    Reduce,
    Statement,
    call,
    free_indices,
)

MAX_CHARACTERS = 20_000
MAX_DEPTH = 100

REDUCTIONS = ("sum", "mean", "max", "min")
_UNARY = ("abs", "cos", "exp", "log", "relu", "rsqrt", "sigmoid", "sin", "sqrt", "tanh")
ARITY = {**dict.fromkeys(_UNARY, 1), "maximum": 2, "minimum": 2, "where": 3}
_OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.Pow: "pow"}
_COMPARISONS = {ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne"}


def parse(text: str) -> tuple[Statement, ...]:
    if len(text) > MAX_CHARACTERS:
        raise ExpressionError(f"The text has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}.")
    lines = [line.strip() for line in text.splitlines()]  # the language has no blocks to indent
    try:
        body = ast.parse("\n".join(lines)).body
    except SyntaxError as error:
        start = (error.offset or 1) - 1
        raise Place((error.text or "").rstrip(), start).error(f"This is not Python: {error.msg}.") from None
    except (RecursionError, MemoryError):
        raise ExpressionError(f"The expression is nested more than {MAX_DEPTH} deep.") from None
    if not body:
        raise ExpressionError(
            "The text is empty. Write a statement such as C[m, n] = sum(A[m, k] * B[k, n])."
        )
    statements = tuple(_Parser(lines).statement(node) for node in body)
    _check_names(statements)
    _check_lookups(statements)
    return statements


class _Parser:
    def __init__(self, lines: list[str]) -> None:
        self.lines = lines
        self.left: tuple[str, ...] = ()
        self.indices: set[str] = set()
        self.reducing = False

    def place(self, node: ast.expr | ast.stmt) -> Place:
        line, start = self.lines[node.lineno - 1], node.col_offset
        end = (node.end_lineno == node.lineno and node.end_col_offset) or len(line.encode())
        if not line.isascii():  # the parser counts bytes
            start, end = (len(line.encode()[:offset].decode()) for offset in (start, end))
        return Place(line, start, end)

    def statement(self, node: ast.stmt) -> Statement:
        match node:
            case ast.Assign(targets=[ast.Subscript() | ast.Name() as target]):
                left = self.read(target)
            case _:
                raise self.place(node).error("A statement has the form C[m, n] = sum(A[m, k] * B[k, n]).")
        self.left = free_indices(left)
        reads = (part for part in ast.walk(node) if isinstance(part, ast.Subscript))
        self.indices = {index for part in reads for index in free_indices(self.read(part))}
        if left != Read.at(left.tensor, self.left):
            raise left.place.error("The subscripts on the left must be plain indices, each used once.")
        return Statement(left.tensor, self.left, self.value(node.value, 0), left.place)

    def value(self, node: ast.expr, depth: int) -> Expr:
        if depth > MAX_DEPTH:
            raise self.place(node).error(f"The expression is nested more than {MAX_DEPTH} deep.")

        def values(*nodes: ast.expr) -> list[Expr]:
            return [self.value(child, depth + 1) for child in nodes]

        match node:
            case ast.Constant(value=int() | float() as number):
                return float(str(number + 0))  # by way of text, so that a huge integer becomes infinity
            case ast.Name(id="inf"):
                return math.inf
            case ast.Name() | ast.Subscript():
                is_index = isinstance(node, ast.Name) and node.id in self.indices
                leaf = self.affine(node) if is_index else self.read(node)
                stray = [index for index in free_indices(leaf) if index not in self.left]
                if stray and not self.reducing:
                    raise self.place(node).error(
                        f"{stray[0]} is not on the left, so it must be inside sum(), mean(), max() or min()."
                    )
                return leaf
            case ast.UnaryOp(op=ast.USub()):
                (operand,) = values(node.operand)
                return -operand if isinstance(operand, float) else call("neg", operand)
            case ast.BinOp(op=ast.Pow()):
                return _power(*values(node.left, node.right))
            case ast.BinOp() if type(node.op) in _OPERATORS:
                return call(_OPERATORS[type(node.op)], *values(node.left, node.right))
            case ast.Compare(ops=[operator]) if type(operator) in _COMPARISONS:
                return call(_COMPARISONS[type(operator)], *values(node.left, *node.comparators))
            case ast.Call(func=ast.Name(id=kind), args=[body], keywords=[]) if kind in REDUCTIONS:
                if self.reducing:
                    raise self.place(node).error("Give a reduction inside another a statement of its own.")
                self.reducing = True
                (term,) = values(body)
                self.reducing = False
                return Reduce(kind, tuple(i for i in free_indices(term) if i not in self.left), term)
            case ast.Call(func=ast.Name(id="max" | "min" as kind), args=[_, _], keywords=[]):
                return call(f"{kind}imum", *values(*node.args))
            case ast.Call(func=ast.Name(id="pad"), keywords=[]):
                match values(*node.args):
                    case [Read() as read]:
                        return replace(read, fill=0.0)
                    case [Read() as read, float() as fill]:
                        return replace(read, fill=fill)
                raise self.place(node).error("pad takes a read and, if not 0, a number: pad(I[h - 1], -inf).")
            case ast.Call(func=ast.Name(id=name), keywords=[]) if ARITY.get(name) == len(node.args):
                return call(name, *values(*node.args))
            case ast.Call(func=ast.Name(id=name)) if name in ARITY or name in REDUCTIONS:
                raise self.place(node).error(f"{name} takes {ARITY.get(name, 1)} argument(s), without names.")
            case ast.Call():
                known = ", ".join(sorted([*ARITY, *REDUCTIONS, "pad"]))
                raise self.place(node.func).error(f"There is no such function. There are: {known}.")
        raise self.place(node).error(
            "Use reads such as A[i, j], numbers, + - * / **, comparisons and functions."
        )

    def read(self, node: ast.expr) -> Read:
        match node:
            case ast.Name(id=tensor):
                return Read(tensor, (), place=self.place(node))
            case ast.Subscript(value=ast.Name(id=tensor)):
                parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
                subscripts = [self.read(p) if isinstance(p, ast.Subscript) else self.affine(p) for p in parts]
                return Read(tensor, tuple(subscripts), place=self.place(node))
        raise self.place(node).error("Only a tensor's name can have subscripts, all in one bracket: A[i, j].")

    def affine(self, node: ast.expr, depth: int = 0) -> Affine:
        match node:
            case ast.Name(id=index):
                return Affine.of({index: 1})
            case ast.Constant(value=int() as number):
                return Affine((), int(number))
            case ast.UnaryOp(op=ast.USub()) if depth < MAX_DEPTH:
                return self.affine(node.operand, depth + 1) * -1
            case ast.BinOp(op=ast.Add() | ast.Sub() | ast.Mult()) if depth < MAX_DEPTH:
                left, right = self.affine(node.left, depth + 1), self.affine(node.right, depth + 1)
                if not isinstance(node.op, ast.Mult):
                    return left + right * (-1 if isinstance(node.op, ast.Sub) else 1)
                if not (left.terms and right.terms):
                    return left * right.constant if left.terms else right * left.constant
        raise self.place(node).error(
            "A subscript is a sum of indices times whole numbers, like 2*h + r - 1, or a lookup like I[b]."
        )


def _power(base: Expr, exponent: Expr) -> Expr:
    """The common powers need no call of `pow`, which does not vectorise."""
    square = call("square", base)
    common: dict[Expr, Expr] = {1.0: base, 2.0: square, 4.0: call("square", square), 0.5: call("sqrt", base)}
    common[-0.5] = call("rsqrt", base)  # as in torch, which differs from pow at -0 and -inf
    if isinstance(base, Read):
        common[3.0] = call("mul", square, base)
    return common.get(exponent, call("pow", base, exponent))


def _check_names(statements: tuple[Statement, ...]) -> None:
    ranks: dict[str, int] = {}
    written = {statement.output for statement in statements}
    for statement in statements:
        for read in statement.reads:
            name = read.tensor
            if name in written and name not in ranks:
                raise read.place.error(f"{name} is read before it is written. Give the result another name.")
            if ranks.setdefault(name, len(read.subscripts)) != len(read.subscripts):
                raise read.place.error(f"{name} has {ranks[name]} subscript(s) elsewhere.")
        if statement.output in ranks:
            raise statement.place.error(f"{statement.output} is written twice.")
        ranks[statement.output] = len(statement.indices)


def _check_lookups(statements: tuple[Statement, ...]) -> None:
    reads = [read for statement in statements for read in statement.reads]
    lookups = [(read, part) for read in reads for part in read.subscripts if isinstance(part, Read)]
    positions = {id(lookup) for _, lookup in lookups}
    values = {read.tensor for read in reads if id(read) not in positions}
    values |= {statement.output for statement in statements}
    for read, lookup in lookups:
        if lookup.tensor in values:
            raise lookup.place.error("A lookup takes its positions from an integer input with no other use.")
        if read.fill is not None:
            raise read.place.error("A lookup cannot be padded.")
