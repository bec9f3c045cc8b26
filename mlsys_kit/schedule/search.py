"""Four searches over one space: the paper's, and the baselines that it is measured against."""

import random
from collections.abc import Callable, Iterator

import numpy as np

from mlsys_kit.hardware.descriptions import Device
from mlsys_kit.schedule import ranking
from mlsys_kit.schedule.bench import Trial
from mlsys_kit.schedule.nest import Nest
from mlsys_kit.schedule.space import Schedule

METHODS = ("model", "genetic", "random", "exhaustive")

# The defaults of Tensor Comprehensions' autotuner.
POPULATION, GENERATIONS, ELITES = 100, 25, 10
CROSSOVER_RATE, MUTATION_RATE = 0.8, 0.07


def search(
    nest: Nest, device: Device, trial: Callable[[Schedule], Trial], method: str = "model", seed: int = 0
) -> Iterator[Trial]:
    """Trials in the order that a method makes them, each only when asked for. No schedule is tried twice."""
    if method == "genetic":
        return _genetic(ranking.space(nest, device).schedules, trial, np.random.default_rng(seed))
    return map(trial, in_order(nest, device, method, seed))


def in_order(nest: Nest, device: Device, method: str, seed: int = 0) -> list[Schedule]:
    """The order of a search that does not depend on what it measures."""
    schedules = ranking.space(nest, device).schedules
    if method == "model":
        return ranking.ranked(nest, device)
    if method == "random":
        return random.Random(seed).sample(schedules, len(schedules))
    if method == "exhaustive":
        return schedules
    raise ValueError(f"There is no search called {method!r}. There are: {', '.join(METHODS)}")


def _genetic(
    schedules: list[Schedule], trial: Callable[[Schedule], Trial], rng: np.random.Generator
) -> Iterator[Trial]:
    """The stand-in for Tensor Comprehensions. It knows only how fast each schedule ran."""
    genes = _genes(schedules)
    speeds: dict[int, float] = {}
    population = rng.permutation(len(schedules))[:POPULATION].tolist()
    for _ in range(GENERATIONS):
        for member in population:
            if member not in speeds:
                yield (result := trial(schedules[member]))
                speeds[member] = 1 / result.measured_s
        fitness = np.array([speeds[member] for member in population])
        # Sigma scaling keeps selection working when all speeds are close.
        fitness = np.maximum(fitness - fitness.mean() + 2 * fitness.std(), 0) + 1e-12
        children = sorted(population, key=lambda member: -speeds[member])[:ELITES]
        while len(children) < len(population):
            parents = genes[rng.choice(population, 3, p=fitness / fitness.sum())]
            columns = np.arange(genes.shape[1])
            child = parents[rng.integers(3, size=len(columns)) * (rng.random() < CROSSOVER_RATE), columns]
            mutations = genes[rng.integers(len(genes), size=len(columns)), columns]
            child = np.where(rng.random(len(columns)) < MUTATION_RATE, mutations, child)
            # Most mixtures of genes are not in the space, so a child is the nearest schedule that is.
            children.append(int(np.argmin((genes != child).sum(1) + rng.random(len(genes)))))
        population = children


def _genes(schedules: list[Schedule]) -> np.ndarray:
    """A row for each schedule and a column for each choice, with the options numbered."""
    rows = [schedule.choices() for schedule in schedules]
    choices = dict.fromkeys(choice for row in rows for choice in row)
    numbers: dict[object, int] = {}
    return np.array(
        [[numbers.setdefault(row.get(choice), len(numbers)) for choice in choices] for row in rows]
    )
