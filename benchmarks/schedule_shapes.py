"""What `benchmarks.schedule` times. The lists and the rule that scales them were fixed before any tuning."""

import csv
import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

from mlsys_kit.schedule import lowering
from mlsys_kit.workloads import operators
from mlsys_kit.workloads.operators import Operator

REFERENCE = Path(__file__).resolve().parents[2] / "shared" / "reference"
MAX_POINTS, MAX_BYTES = 1.5e9, 100e6  # on a CPU

FAMILIES = {
    "fused": "conv lut1 lut2 mlp1 mlp3 group_norm sum_squares var sum_and_squares moments wavenet",
    "grouped": "group_conv",
    "small-batched": "batch_matmul tensordot kronecker_step1 kronecker_step2 kronecker_step3",
    "plain product": "tmm c3",
    "plain reduction": "sum mean",
}

# The constants of the CPU model were fitted to other shapes than these.
HELD_OUT = {
    "matmul 448x640x320": operators.matmul(448, 640, 320),
    "matmul 35x2113x700": operators.matmul(35, 2113, 700),
    "transposed matmul 200x360x900": operators.tmm(200, 360, 900),
    "batched matmul 300x40x56x24": operators.batch_matmul(300, 40, 56, 24),
    "grouped convolution 12x12 at 18x18": operators.group_conv(8, 16, 12, 12, 18, 18, 3, 3),
    "convolution 24x48 at 30x30": operators.conv(4, 24, 48, 30, 30, 3, 3),
    "contraction adb,cd->cba": operators.contraction("adb,cd->cba", a=112, b=144, c=28, d=80),
    "contraction bged,cafg->fedcba": operators.contraction(
        "bged,cafg->fedcba", a=24, b=10, c=8, d=12, e=6, f=10, g=24
    ),
    "min-plus 300x280x260": operators.min_plus(300, 280, 260),
    "distance 500x420x96": operators.distance(500, 420, 96),
}


# One operator of each family, written as is natural for a compiler that fuses.
COMPILED = {
    "fused: TC 21 mlp1": (operators.mlp1(128, 2000, 128), lambda x, w, bias: (x @ w + bias).relu()),
    "grouped: TC 3": (
        operators.group_conv(32, 32, 8, 8, 28, 28, 3, 3),
        lambda x, w, bias: (
            torch.conv2d(x.flatten(1, 2), w.flatten(0, 1), bias.flatten(), groups=32)
            .unflatten(1, (32, 8))
            .contiguous()
        ),
    ),
    "small-batched: TC 1": (operators.batch_matmul(500, 26, 72, 26), torch.bmm),
    "permuted: TCCG 2": (
        operators.contraction("acd,db->cba", a=192, b=24, c=376, d=192),
        lambda a, b: torch.einsum("acd,db->cba", a, b).contiguous(),
    ),
    "min-plus": (operators.min_plus(500, 600, 300), lambda a, b: (a[:, :, None] + b).amin(1)),
    "1-norm distance": (operators.distance(500, 600, 300), lambda a, b: (a[:, None] - b).abs().sum(2)),
}


def scaled(
    make: Callable[..., Operator], sizes: dict[str, int], device: str
) -> tuple[Operator, dict[str, int]]:
    """For a CPU, halve the largest size until the operator is within the limits. Lookup tables stay."""
    while device == "cpu" and not (operator := make(**sizes)).op.lookups:
        posed = lowering.problem(
            operator.op, *(torch.empty(s, device="meta") for s in operator.shapes), device="cpu"
        )
        points = sum(math.prod(nest.extents.values()) for nest in posed.nests)
        if points <= MAX_POINTS and sum(layout.size_bytes for layout in posed.layouts.values()) <= MAX_BYTES:
            break
        largest = max(sizes, key=sizes.__getitem__)
        sizes = {**sizes, largest: sizes[largest] // 2}
    return make(**sizes), sizes


def _rows(name: str, column: str) -> Iterator[tuple[dict[str, str], dict[str, int]]]:
    with (REFERENCE / "shapes" / name).open(encoding="utf-8") as file:
        for row in csv.DictReader(file):
            yield row, {pair.split("=")[0]: int(pair.split("=")[1]) for pair in row[column].split()}


def listed(device: str) -> Iterator[tuple[str, str, Operator]]:
    """Family, name and operator."""
    cases: list[tuple[str, str, Callable[..., Operator], dict[str, int]]] = []
    for row, sizes in _rows("tc_benchmarks.csv", "sizes"):
        family = next(family for family, members in FAMILIES.items() if row["op"] in members.split())
        cases.append(
            (family, f"TC {row['id']} {row['op']}", operators.TENSOR_COMPREHENSIONS[row["op"]], sizes)
        )
    for number, (row, sizes) in enumerate(_rows("tccg_contractions.csv", "sizes_fp32"), 1):
        equation = row["einsum_row_major"]
        family = "plain product" if len(sizes) == 3 else "permuted"
        cases.append((family, f"TCCG {number} {equation}", partial(operators.contraction, equation), sizes))
    for m, n, k in [(1024, 1024, 1024), (1000, 999, 1001), (1760, 128, 1760)]:
        cases.append(("plain product", "matmul", operators.matmul, {"M": m, "N": n, "K": k}))
    for m, n, k in [(256, 256, 256), (500, 600, 300)]:
        for name, make in [
            ("min-plus", operators.min_plus),
            ("1-norm distance", operators.distance),
            ("max-norm distance", partial(operators.distance, p=math.inf)),
        ]:
            cases.append(("min-plus and distance", name, make, {"M": m, "N": n, "K": k}))
    for family, name, make, sizes in cases:
        operator, used = scaled(make, sizes, device)
        yield family, f"{name} {'x'.join(map(str, used.values()))}{' (scaled)' * (used != sizes)}", operator
