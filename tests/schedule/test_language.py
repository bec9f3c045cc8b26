"""Parsing, range inference and the plain-torch meaning."""

import pytest
import torch
from torch.nn import functional

from mlsys_kit import schedule
from mlsys_kit.schedule import ExpressionError


@pytest.mark.parametrize(
    ("text", "message", "pointed_at"),
    [
        ("C[m, n] = A[m, k] * B[k, n]", "k is not on the left", "A[m, k]"),
        ("C[m] = sum(A[m * k])", "A subscript is a sum", "m * k"),
        ("C[m] = sum(A[m, :])", "A subscript is a sum", ":"),
        ("C[m] = frobnicate(A[m])", "no such function", "frobnicate"),
        ("C[m] = relu(A[m], 2)", "relu takes 1", "relu(A[m], 2)"),
        ("C[m] = max(sum(A[m, k, j]))", "a statement of its own", "sum(A[m, k, j])"),
        ("C[m + 1] = A[m]", "plain indices", "C[m + 1]"),
        ("C[m, m] = A[m]", "plain indices", "C[m, m]"),
        ("C[m] += A[m]", "has the form", "C[m] += A[m]"),
        ("C[m] = C[m] + A[m]", "read before it is written", "C[m]"),
        ("B[m] = A[m]\nB[n] = A[n]", "written twice", "B[n]"),
        ("C[m] = A[m] + A[m, m]", "1 subscript", "A[m, m]"),
        ("C[m] = A[I[m]] + I[m]", "no other use", "I[m]"),
        ("C[m] = pad(A[I[m]])", "cannot be padded", "A[I[m]]"),
        ("Ç[µ] = Å[µ] @ B[µ]", "Use reads", "Å[µ] @ B[µ]"),
        ("C[m] = sum(A[m, k]", "not Python", "("),
        ("C[m] = __import__('os').getpid()", "no such function", "__import__('os').getpid"),
    ],
)
def test_errors_point_at_the_place(text, message, pointed_at):
    with pytest.raises(ExpressionError, match=message) as raised:
        schedule.define(text)
    line, carets = str(raised.value).splitlines()[-2:]
    assert line[carets.index("^") : len(carets)] == pointed_at


@pytest.mark.parametrize(
    "text", ["", "C[i] = " + "-" * 500 + "A[i]", "C[i] = " + "A[i] + " * 5000 + "1", "C = 1"]
)
def test_empty_deep_and_long_texts_are_refused(text):
    with pytest.raises(ExpressionError):
        schedule.define(text)


def test_text_as_people_paste_it():
    op = schedule.define(
        "\r\n    # doubled\r\n    D[i] = 2 * A[i]\r\n    E[i] = (D[i] +\r\n  B[i])  # added\r\n"
    )
    assert (op.inputs, op.outputs) == (("A", "B"), ("E",))
    assert op.reference(torch.ones(2), torch.ones(2)).tolist() == [3, 3]


def test_ranges_are_as_large_as_every_read_allows():
    b = torch.arange(5.0)
    assert torch.equal(schedule.define("O[i, j] = B[i] + B[j + 3]").reference(b), b[:, None] + b[3:])
    assert schedule.define("O[i] = B[i + 1] - B[i]").reference(b).tolist() == [1] * 4
    assert schedule.define("O[i] = B[4 - i]").reference(b).tolist() == [4, 3, 2, 1, 0]


@pytest.mark.parametrize(
    ("text", "shapes", "message"),
    [
        ("O[i] = B[i - 1]", [(5,)], "may read outside B"),
        ("O[i] = B[i + 7]", [(5,)], "may read outside B"),
        ("O[i] = sum(A[i] * B[i + k] * W[k])", [(5,), (5,), (2,)], "may read outside B"),
        ("C[m, n] = sum(A[m, k] * B[k, n])", [(2, 3), (4, 5)], "k has 4 values in B, but 3 in A"),
        ("O[h] = max(I[2*h + r])", [(8,)], "Pass ranges={'r'"),
        ("O[i] = A[i]", [(2, 3)], "takes 2 subscript"),
        ("O[i] = max(A[i, k])", [(2, 0)], "no max of none"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(text, shapes, message):
    with pytest.raises(ExpressionError, match=message):
        schedule.tune(schedule.define(text), *map(torch.ones, shapes))


@pytest.mark.parametrize("options", [{"ranges": {"q": 2}}, {"ranges": {"i": -1}}, {"outputs": ["A"]}])
def test_bad_options_are_refused(options):
    with pytest.raises(ExpressionError):
        schedule.define("O[i] = A[i]", **options)


@pytest.mark.parametrize(("stride", "dilation", "padding"), [(1, 1, 0), (2, 1, 1), (1, 2, 2), (3, 2, 1)])
def test_a_convolution_has_torchs_shape_and_values(stride, dilation, padding):
    x, w = torch.randn(2, 3, 17), torch.randn(4, 3, 3)
    op = schedule.define(
        f"O[n, f, h] = sum(pad(I[n, c, {stride}*h + {dilation}*r - {padding}]) * W[f, c, r])"
    )
    expected = functional.conv1d(x, w, None, stride, padding, dilation)
    torch.testing.assert_close(op.reference(x, w), expected)
    torch.testing.assert_close(schedule.tune(op, x, w, top_k=1)(x, w), expected)


@pytest.mark.parametrize(
    "equation", ["bnm,bkm->bnk", "ij,jk", "ii->i", "ii", "i,j->ji", "ab,bc,cd->da", "iJ->", ",a->a"]
)
def test_einsum_is_torchs(equation):
    sizes = {"b": 3, "n": 18, "k": 5}
    operands = [
        torch.randn([sizes.get(letter, 4) for letter in part]) for part in equation.split("->")[0].split(",")
    ]
    op, expected = schedule.einsum(equation), torch.einsum(equation, *operands)
    torch.testing.assert_close(op.reference(*operands), expected)
    torch.testing.assert_close(schedule.tune(op, *operands, top_k=1)(*operands), expected)


@pytest.mark.parametrize("equation", ["...a,ab->...b", "ab->c", "ab->aa", "a1"])
def test_bad_equations_are_refused(equation):
    with pytest.raises(ExpressionError):
        schedule.einsum(equation)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ((torch.ones(2),), "takes 2 tensor"),
        ((torch.ones(2), [1.0, 2.0]), "B must be a dense"),
        ((torch.ones(2), torch.ones(2).to_sparse()), "B must be a dense"),
        ((torch.ones(2), torch.ones(2).double()), "one type"),
        ((torch.ones(2), torch.ones(2).long()), "B is torch.int64"),
        ((torch.ones(2), torch.ones(2, device="meta")), "B is on meta"),
        ((torch.ones(2).half(), torch.ones(2).half()), "only on a GPU"),
    ],
)
def test_wrong_inputs_are_refused_by_name(inputs, message):
    kernel = schedule.tune(schedule.define("C[i] = A[i] + B[i]"), torch.ones(2), torch.ones(2), top_k=1)
    with pytest.raises(TypeError, match=message):
        kernel(*inputs)
