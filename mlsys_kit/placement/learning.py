"""Training the grouper and the placer together by policy gradient.

A policy settles within some dozens of updates, on the best that its groups allow. So training goes in rounds:
each makes new groups, coarser or finer, around what the last one found.
"""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlsys_kit.hardware.devices import default_device
from mlsys_kit.hardware.seeding import seeded
from mlsys_kit.placement.baselines import equal_work_split
from mlsys_kit.placement.contest import Contest
from mlsys_kit.placement.policy import Policy, features
from mlsys_kit.placement.simulator import compiled
from mlsys_kit.placement.units import unit_devices
from mlsys_kit.placement.warm_start import WarmStart

MAX_DRAWS = 400_000  # units times samples in one batch
MEASURED_SAMPLES = 6  # a real run is dear, so learn after every few
REHEARSED = 10_000  # simulated placements before the first real run
FIRST_GROUPS = 4  # for each device: few, so that the first round settles the outline
ELITE = 3  # about so many of the best draws in a batch get the credit
EXPLORING = 0.25  # the share of the budget in which every other round forgets the devices found so far
SETBACK = 0.03  # how much worse a round may end and still be built on; this fades as the budget is spent


@dataclass(frozen=True)
class Recipe:
    """How to train. `search` takes one as its method."""

    samples: int = 64  # placements drawn for each update
    epochs: int = 1  # updates from one batch: 1 is REINFORCE, more is PPO, and 0 learns nothing
    learning_rate: float = 3e-3  # of the two networks
    prior_learning_rate: float = 15.0  # of the tables of logits that are added to their outputs
    warm_start: bool = True
    ranked: bool = True  # advantages from ranks within the batch, not from a moving average of rewards
    entropy: float = 0.003  # reward for staying undecided
    patience: float = 5  # batches without a better placement that end a round


TUNED = Recipe()
PLAIN = Recipe(16, 1, 3e-3, 0, warm_start=False, ranked=False, entropy=0, patience=math.inf)
UNTRAINED = Recipe(epochs=0, patience=math.inf)  # only draws from the first warm start
REGROUPING = Recipe(epochs=0)  # the rounds, with no gradient


class _Found(NamedTuple):
    shortfall_bytes: float
    soft_ms: float
    device: np.ndarray  # [unit]

    def beats(self, other: "_Found", factor: float = 1.0) -> bool:
        return (self.shortfall_bytes, self.soft_ms) < (other.shortfall_bytes, other.soft_ms * factor)


@torch.inference_mode(False)  # which also turns gradients on, whatever the caller has set
def learn(contest: Contest, recipe: Recipe = TUNED) -> None:
    units, rng = contest.units, contest.rng
    count, devices = units.work_ms.shape
    inputs, warm = features(contest.problem, units), WarmStart(contest.tables, units, rng)
    most, start = min(256, 20 * devices, count), _Found(math.inf, math.inf, equal_work_split(units))
    rehearsed = contest.measured and recipe.warm_start
    if rehearsed:
        start = _rehearse(contest, recipe)
        if contest.spent >= 1:
            return
    for number in itertools.count():
        groups = math.ceil(most * 0.1 ** rng.random())
        if not recipe.warm_start:
            priors = np.zeros((count, most)), np.zeros((most, devices))
        elif rehearsed:
            priors = warm.near(start.device, groups, strays=1)
        elif number == 0:
            priors = warm.anywhere(min(FIRST_GROUPS * devices, count))
        elif number % 2 and contest.spent < EXPLORING:
            priors = warm.anywhere(groups)
        else:
            priors = warm.near(start.device, groups, strays=(groups / 2) ** rng.random())
        with seeded(int(rng.integers(2**31))):
            policy = Policy(inputs, *(torch.tensor(prior, dtype=torch.float32) for prior in priors))
        found = _round(contest, policy.to(default_device()), recipe)
        if contest.spent >= 1:
            return
        if found.beats(start, 1 + SETBACK * (1 - contest.spent)):
            start = found


def _rehearse(contest: Contest, recipe: Recipe) -> _Found:
    """A real step costs as much as thousands of simulated ones, so learn from the simulator first."""
    rehearsal = Contest(contest.problem, contest.seconds / 4, REHEARSED, int(contest.rng.integers(2**31)))
    learn(rehearsal, recipe)
    device = unit_devices(contest.units, rehearsal.ranking()[0].where)
    _, (shortfall,), (time_ms,) = contest.score_units(device)
    return _Found(shortfall, time_ms, device)


def _round(contest: Contest, policy: Policy, recipe: Recipe) -> _Found:
    """Trains until the policy has settled, and returns the best placement that it drew."""
    units, hardware = contest.units, policy.features.device
    priors = [policy.group_prior, policy.device_prior]
    weights = [weight for name, weight in policy.named_parameters() if "prior" not in name]
    # Adam would take full steps on the mere noise of choices that are rarely drawn, so the tables get SGD.
    optimizers = (
        torch.optim.Adam(weights, recipe.learning_rate, fused=True),
        torch.optim.SGD(priors, recipe.prior_learning_rate),
    )
    samples = min(
        recipe.samples, MEASURED_SAMPLES if contest.measured else MAX_DRAWS // len(units.work_ms) + 8
    )
    baseline, best, stale = math.nan, _Found(math.inf, math.inf, equal_work_split(units)), 0
    while True:
        log_p = policy()
        old = [table.detach() for table in log_p]
        rows = contest.affordable(samples)
        group, device = (_draw(table, rows, contest.rng) for table in old)  # [sample, unit], [sample, group]
        batch = np.take_along_axis(device, group, 1)
        cost_ms, shortfall, soft_ms = contest.score_units(batch)
        row = np.lexsort((soft_ms, shortfall))[0]
        found = _Found(shortfall[row], soft_ms[row], batch[row])
        stale = 0 if found.beats(best, 0.999) else stale + 1
        best = found if found.beats(best) else best
        if contest.spent >= 1 or stale >= recipe.patience:
            return best

        if recipe.ranked:
            advantage = _ranked(soft_ms, shortfall)
        else:
            fails = (shortfall > 0) | np.isinf(cost_ms)
            reward = -np.sqrt(np.where(fails, 10 * units.work_ms.min(1).sum(), cost_ms))
            baseline = reward.mean() if math.isnan(baseline) else 0.9 * baseline + 0.1 * reward.mean()
            advantage = (reward - baseline) / (abs(baseline) + 1e-9)
        credits = [
            torch.from_numpy(_credit(drawn, advantage / rows, table.shape[1])).to(hardware)
            for drawn, table in zip((group, device), old, strict=True)
        ]
        for epoch in range(recipe.epochs):
            log_p = policy() if epoch else log_p
            gain = sum(map(_clipped_gain, log_p, old, credits))
            entropy = -(log_p[1].exp() * log_p[1]).sum()
            policy.zero_grad()
            (-gain - recipe.entropy * entropy).backward()
            for optimizer in optimizers:
                optimizer.step()


def _clipped_gain(log_p: Tensor, old_log_p: Tensor, credit: Tensor) -> Tensor:
    """PPO's objective, choice by choice. While the policy is the old one, its gradient is REINFORCE's."""
    ratio = (log_p - old_log_p).exp()
    return (credit[0] * ratio.clamp(max=1.3) + credit[1] * ratio.clamp(min=0.7)).sum()


def _ranked(cost_ms: np.ndarray, shortfall: np.ndarray) -> np.ndarray:
    """One cut of a huge tensor would drown all other differences in cost. In rank it cannot."""
    rank = np.unique(np.column_stack([shortfall, cost_ms]), axis=0, return_inverse=True)[1].ravel()
    below = np.searchsorted(np.sort(rank), rank)
    utility = np.exp(-below / ELITE)
    return (utility - utility.mean()) / (utility.std() + 1e-9)


def _draw(log_p: Tensor, samples: int, rng: np.random.Generator) -> np.ndarray:
    """[sample, row]: a column for each row of the table."""
    p = log_p.exp().cpu()
    return _invert(p.numpy(), p.argmax(1).numpy(), rng.random((samples, len(p)), np.float32))


@compiled
def _invert(p: np.ndarray, likeliest: np.ndarray, uniform: np.ndarray) -> np.ndarray:
    """Walk round from the likeliest column, where nearly every draw of a trained policy stops."""
    drawn = np.empty(uniform.shape, np.int32)
    for sample in range(len(uniform)):
        for row in range(len(p)):
            column, left = likeliest[row], uniform[sample, row] * 0.99999  # rounded, p may sum to under 1
            while left >= p[row, column]:
                left -= p[row, column]
                column = (column + 1) % p.shape[1]
            drawn[sample, row] = column
    return drawn


@compiled
def _credit(drawn: np.ndarray, advantage: np.ndarray, columns: int) -> np.ndarray:
    """[positive or negative, row, column]: the advantages of the samples that made each choice, summed."""
    credit = np.zeros((2, drawn.shape[1], columns), np.float32)
    for sample in range(len(drawn)):
        for row in range(drawn.shape[1]):
            credit[int(advantage[sample] < 0), row, drawn[sample, row]] += advantage[sample]
    return credit
