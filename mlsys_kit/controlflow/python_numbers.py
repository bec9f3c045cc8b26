"""A Python number that changes in a loop is a 0-d tensor in the graph, but keeps Python's arithmetic.

As a plain tensor, `1 / i` would have single precision, `i += 1` would also change an earlier `j = i`, and
`t * x` would turn a float32 `x` into float64.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from mlsys_kit.controlflow.errors import Untraceable

DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}

# Torch shows `i + 1` as "add", `i += 1` as "add_", `1 - i` as "__rsub__" and `i &= 1` as "__iand__".
_ARITHMETIC = {
    "add",
    "sub",
    "mul",
    "div",
    "floordiv",
    "floor_divide",
    "remainder",
    "mod",
    "pow",
    "neg",
    "abs",
}
_OTHERS = {"and", "or", "xor", "lshift", "rshift", "lt", "le", "gt", "ge", "eq", "ne"}
_SPELLINGS = ("{}", "{}_", "__{}__", "__r{}__", "__i{}__")
OPERATORS = {form.format(stem): stem for stem in _ARITHMETIC | _OTHERS for form in _SPELLINGS}


def is_number(thing: Any) -> bool:
    return type(thing) in DTYPES or (isinstance(thing, torch.Tensor) and hasattr(thing, "stands_for_number"))


def marked(tensor: Any, number: bool = True) -> Any:
    if number:
        tensor.stands_for_number = True
    return tensor


def among(operands: Sequence[Any]) -> bool:
    return any(map(_is_marked, operands))


def operate(function: Callable[..., Any], name: str, operands: Sequence[Any]) -> Any:
    """Apply one of the OPERATORS to operands, some of which stand for numbers."""
    stem, first = OPERATORS[name], operands[0]
    if is_number(first) and name in (f"{stem}_", f"__i{stem}__"):
        function = getattr(torch.Tensor, stem, None) or getattr(torch.Tensor, f"__{stem}__")
    tensors = [each for each in operands if isinstance(each, torch.Tensor) and not is_number(each)]
    if tensors:
        return function(*(_beside(tensors[0], each) if _is_marked(each) else each for each in operands))
    dtypes = {DTYPES.get(type(each)) or getattr(each, "dtype", None) for each in operands}
    if stem == "div" or torch.float64 in dtypes:
        dtype = torch.float64
    else:
        dtype = torch.bool if dtypes == {torch.bool} and stem not in _ARITHMETIC else torch.int64
        exponent = first if name == "__rpow__" else operands[-1]
        if stem == "pow" and (_is_marked(exponent) or exponent < 0):
            raise Untraceable("an int to a changing or negative power may be a float; write 2.0 ** i")
    return marked(function(*(each.to(dtype) if _is_marked(each) else each for each in operands)))


def _is_marked(thing: Any) -> bool:
    return isinstance(thing, torch.Tensor) and is_number(thing)


def _beside(tensor: torch.Tensor, number: torch.Tensor) -> torch.Tensor:
    """The number, in a dtype that gives the result that a Python number would."""
    example = next(kind(1) for kind, dtype in DTYPES.items() if dtype == number.dtype)
    wanted = torch.result_type(tensor, example)
    return number if torch.result_type(tensor, number) == wanted else number.to(wanted)
