"""Each exercise is one stage of the optimiser in miniature."""

import functools
import math
import random
from collections.abc import Callable
from typing import Any

from mlsys_kit.lab.exercise import Exercise

Launch = dict[str, int]
Code = list[tuple[str, list[str]]]
Sites = list[tuple[str, int]]


def _launches(rng: random.Random) -> tuple[list[Launch]]:
    names = ("height", "pad", "seed", "stride")
    launches = [{name: rng.randint(1, 9) for name in names}] * rng.randint(3, 5)
    for name in rng.sample(names, 2):
        index = rng.randrange(len(launches))
        launches[index] = launches[index] | {name: 10}
    return (launches,)


def _agreed(launches: list[Launch]) -> Launch:
    return dict(set.intersection(*(set(launch.items()) for launch in launches)))


determined = Exercise(
    _launches,
    _agreed,
    [
        "Start from the first launch's values.",
        "Keep a name only if `all(...)` of the launches have that same value for it.",
    ],
    {
        "A value can change and change back, so look at every launch.": lambda runs: _agreed(
            [runs[0], runs[-1]]
        )
    },
)


def _code(rng: random.Random) -> tuple[Code, set[str]]:
    code: Code = []
    for _ in range(6):
        defined = ["width", "pad", "tid", *(register for register, _ in code)]
        code.append((f"r{rng.randint(1, 4)}", rng.sample(defined, 2)))
    return code, {"width", "pad"}


def _propagate(code: Code, given: set[str], test: Callable[..., bool] = all, forget: bool = True) -> set[str]:
    known = set(given)
    for register, sources in code:
        if test(source in known for source in sources):
            known.add(register)
        elif forget:
            known.discard(register)
    return known


propagate = Exercise(
    _code,
    _propagate,
    [
        "Walk through the instructions in order, with a set of the names that are determined so far.",
        "A register joins the set if all its sources are in it, and leaves the set otherwise.",
    ],
    {
        "One varying source is enough to make a result vary.": lambda code, given: _propagate(
            code, given, any
        ),
        "A register that is overwritten with a varying value is no longer determined.": (
            lambda code, given: _propagate(code, given, forget=False)
        ),
    },
)


def _dividends(rng: random.Random) -> tuple[int, list[int]]:
    divisor = rng.choice([1, 2, 3, 7, 14, 56, 64, 112, rng.randint(1, 100_000)])
    top = (2**31 - 1) // divisor * divisor  # errors show first at a large multiple, or just below one
    return divisor, [0, divisor, rng.randrange(2**31), top - 1, top]


def _divide(answer: Callable[[int], Any], divisor: int, dividends: list[int]) -> list[int] | str:
    multiplier, shift = answer(divisor)
    if isinstance(multiplier, float) or isinstance(shift, float):
        raise TypeError("The multiplier and the shift must be integers. `/` gives a float, and `//` an int.")
    if multiplier >= 2**33:
        return "a multiplier of over 33 bits"
    return [x * multiplier >> shift for x in dividends]


magic = Exercise(
    _dividends,
    lambda divisor, dividends: [x // divisor for x in dividends],
    [
        "multiplier / 2**shift stands for 1 / d. Round it up, so that exact multiples of d come out right.",
        "Rounding adds less than x / 2**shift, and that has to stay below 1 / d for every x under 2**31.",
        "So 2**shift must be at least 2**31 * d: take 31 + (d - 1).bit_length().",
    ],
    {
        "Rounded down, the multiplier makes d / d come out as 0.": (
            lambda d: (2 ** (31 + (d - 1).bit_length()) // d, 31 + (d - 1).bit_length())
        ),
        "A shift of 32 is too coarse for large dividends. It has to grow with d.": lambda d: (
            2**32 // d + 1,
            32,
        ),
    },
    _divide,
)


def _template(rng: random.Random) -> tuple[bytes, Sites, dict[str, int]]:
    sites = [(rng.choice(["width", "offset"]), 8 * index + 4) for index in range(3)]
    image = b"".join(rng.randbytes(4) + bytes(4) for _ in sites)
    return image, sites, {"width": rng.randint(1, 999), "offset": rng.randint(-999, 999)}


def _patch(image: bytes, sites: Sites, values: dict[str, int], step: int = 1) -> bytes:
    for hole, offset in sites:
        image = image[:offset] + (values[hole] % 2**32).to_bytes(4, "little")[::step] + image[offset + 4 :]
    return image


patch = Exercise(
    _template,
    _patch,
    [
        "Copy the image into a `bytearray`, whose slices can be assigned to.",
        '`value.to_bytes(4, "little", signed=True)` gives the four bytes.',
    ],
    {
        "The lowest byte comes first.": functools.partial(_patch, step=-1),
        "A hole can be used at several sites.": lambda image, sites, values: _patch(
            image, [*dict(sites).items()], values
        ),
    },
)


def _break_even(
    ready_us: int, original_us: int, variant_us: int, rounding: Callable[[float], int] = math.ceil
) -> float:
    return rounding(ready_us / (original_us - variant_us)) if variant_us < original_us else math.inf


break_even = Exercise(
    lambda rng: (rng.choice([250, 30_000, 90_000]), rng.randint(60, 200), rng.randint(20, 120)),
    _break_even,
    [
        "Each launch saves `original_us - variant_us`.",
        "Divide, round up, and mind a saving that is not positive.",
    ],
    {
        "Part of a launch cannot be made, so round up.": lambda ready, old, new: _break_even(
            ready, old, new, math.floor
        ),
        "A variant that is no faster never pays.": lambda ready, old, new: (
            math.ceil(ready / (old - new)) if old != new else math.inf
        ),
    },
)
