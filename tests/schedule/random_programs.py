"""Seeded random operators, inputs and schedules, each with its meaning as plain Python loops over floats."""

import itertools
import math
import random

import torch

from mlsys_kit import schedule
from mlsys_kit.schedule import lowering, ranking
from mlsys_kit.schedule.space import Schedule

FUNCTIONS = {
    "abs": abs,
    "exp": math.exp,
    "log": math.log,
    "sqrt": math.sqrt,
    "tanh": math.tanh,
    "sin": math.sin,
    "relu": lambda x: max(x, 0.0),
    "sigmoid": lambda x: 1 / (1 + math.exp(-x)),
    "maximum": max,
    "minimum": min,
    "where": lambda test, a, b: a if test else b,
    "pad": lambda x: x,
}
UNARY = [
    "abs({})",
    "tanh({})",
    "relu({})",
    "sigmoid({})",
    "({})**2",
    "-{}",
    "exp(sin({}))",
    "log(abs({}) + 1)",
]
BINARY = ["{} * {}"] * 5 + ["({} + {})", "({} - {})", "maximum({}, {})", "{} / (abs({}) + 1)"]


class Padded:
    def __init__(self, tensor):
        self.values = dict(
            zip(itertools.product(*map(range, tensor.shape)), tensor.flatten().tolist(), strict=True)
        )

    def __getitem__(self, at):
        return self.values.get(at if isinstance(at, tuple) else (at,), 0.0)


class Case:
    def __init__(self, seed, dtype=torch.float32, max_points=6000):
        self.rng = rng = random.Random(seed)
        self.generator, self.dtype, self.tensors = torch.Generator().manual_seed(seed), dtype, {}
        self.left, self.reduced = (
            list("ijm")[: rng.choice([0, 1, 2, 2, 2, 3])],
            list("kl")[: rng.choice([0, 1, 1, 2])],
        )
        self.extents = {
            i: rng.choice([1, 2, 3, 5, 8, 16, 17, 23, 37, 70, 131]) for i in self.left + self.reduced
        }
        while math.prod(self.extents.values()) > max_points:
            longest = rng.choice(list(self.extents))
            self.extents[longest] = self.extents[longest] // 2 + 1
        everything = self.left + self.reduced
        first = self.read(
            [i for i in everything if i in self.reduced or i != self.left[-1] or rng.random() < 0.4]
        )
        second = self.read([i for i in everything if i != everything[0] or rng.random() < 0.3])
        self.body = rng.choice(BINARY).format(rng.choice(["{}"] * 16 + UNARY).format(first), second)
        self.kind = rng.choice(["sum", "sum", "sum", "max", "min", "mean"])
        self.epilogue = (
            "{}" if rng.random() < 0.5 else rng.choice(UNARY).format(f"({{}} + {self.read(self.left[:2])})")
        )
        target = f"Out[{', '.join(self.left)}]" if self.left else "Out"
        value = self.epilogue.format(f"{self.kind}({self.body})")
        self.op = schedule.define(f"{target} = {value}", ranges=self.extents)
        self.inputs = [self.tensors[name] for name in self.op.inputs]

    def read(self, indices):
        rng, indices = self.rng, self.rng.sample(indices, len(indices))
        dimensions, padded, looked_up = [], False, False
        while indices:
            index = indices.pop()
            size, roll = self.extents[index], rng.random()
            if roll < 0.15 and indices:
                other, step = indices.pop(), rng.choice([1, 1, 2])
                dimensions.append((f"{step}*{index} + {other}", step * (size - 1) + self.extents[other]))
            elif roll < 0.2:
                dimensions.append((f"{size - 1} - {index}", size))
            elif roll < 0.28 and not looked_up:
                dimensions.append((f"{index} - 1", max(size - 2, 1)))
                padded = True
            elif roll < 0.35 and not padded:
                name, looked_up = f"I{len(self.tensors)}", True
                integers = rng.choice([torch.int32, torch.int64])
                self.tensors[name] = torch.randint(7, (size,), generator=self.generator, dtype=integers)
                dimensions.append((f"{name}[{index}]", 7))
            else:
                dimensions.append((index, size))
        name, shape = f"T{len(self.tensors)}", [size for _, size in dimensions] or [1]
        step = rng.choice([1, 1, 1, 2, 5])
        whole = torch.randn([*shape[:-1], shape[-1] * step + 1], generator=self.generator).to(self.dtype)
        self.tensors[name] = whole[..., 1::step] if rng.random() < 0.5 else whole[..., 1::step].contiguous()
        text = f"{name}[{', '.join(subscript for subscript, _ in dimensions) or 0}]"
        return f"pad({text})" if padded else text

    def expected(self):
        """Python evaluates the text, so this shares nothing with the package."""
        scope = {**FUNCTIONS, **{name: Padded(tensor) for name, tensor in self.tensors.items()}}
        scope |= {"mean": lambda terms: math.fsum(terms) / len(terms), "sum": math.fsum}

        def loops(indices):
            return "".join(f" for {i} in range({self.extents[i]})" for i in indices) or " for _ in [0]"

        text = self.epilogue.format(f"{self.kind}([{self.body}{loops(self.reduced)}])")
        values = eval(f"[{text}{loops(self.left)}]", scope)
        return torch.tensor(values, dtype=torch.float64).view([self.extents[i] for i in self.left])

    def program(self, device="cpu", wild=False):
        """Under schedules drawn from the space or, if `wild`, from far outside its constraints."""
        posed = lowering.problem(self.op, *self.inputs, device=device)
        chosen = []
        for nest in posed.nests:
            split = self.rng.choice([1, 1, 2, 3]) if nest.size(nest.reduced[:1]) >= 8 else 1
            (main, *_), _ = ranking.split_reduction(nest, split)
            inside = self.rng.choice([s for s in ranking.space(main, posed.device).schedules if s.split == 1])
            fields = vars(self.wild(main) if wild and main.extents else inside)
            chosen.append(Schedule(**{**fields, "split": split}))
        return schedule.generate(self.op, *self.inputs, device=device, schedules=chosen)

    def wild(self, nest):
        rng = self.rng
        vector, width = rng.choice(list(nest.extents)), rng.choice([2, 4, 8, 16])
        tiles = {index: rng.randint(1, extent) for index, extent in nest.extents.items()}
        registers = {index: rng.randint(1, min(tiles[index], 3)) for index in nest.parallel}
        registers[vector] = rng.randint(1, min(tiles[vector], 2 * width))
        if vector in nest.reduced:
            tiles[vector] -= tiles[vector] % registers[vector]
        plain = [n for n, operand in enumerate(nest.operands) if not operand.lookups and not operand.bounds]
        packed = tuple(number for number in plain if rng.random() < 0.5)
        order = tuple(rng.sample(nest.parallel, len(nest.parallel)))
        ahead = tuple(n for n in (*plain, len(nest.operands)) if rng.random() < 0.3)
        return Schedule(
            tiles, registers, order, packed, ahead, width=width, vector=vector, threads=rng.choice([1, 2])
        )
