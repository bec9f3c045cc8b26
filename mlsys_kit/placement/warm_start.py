"""Where a round of learning starts: groups that keep large tensors inside, near a known placement."""

import math

import numpy as np

from mlsys_kit.placement.tables import Tables
from mlsys_kit.placement.units import DisjointSets, Units, neighbours

NEIGHBOURS_DEVICE = 1.5  # the logit by which a group prefers a device that it already talks to


class WarmStart:
    """Makes the logits that `Policy` adds to its own: [unit, group] and [group, device]."""

    def __init__(self, t: Tables, units: Units, rng: np.random.Generator) -> None:
        edges = neighbours(t, units)
        self.units, self.rng = units, rng
        self.pairs, self.cut_bytes = edges[:, :2], t.size_bytes[edges[:, 2]]

    def near(self, device: np.ndarray, groups: int, strays: float) -> tuple[np.ndarray, np.ndarray]:
        """In a draw, about `strays` groups leave `device[unit]`, and about one unit leaves its group."""
        count, devices = self.units.work_ms.shape
        group = self._grouped(device, groups)
        groups = int(group.max()) + 1
        group_prior, device_prior = np.zeros((count, groups)), np.zeros((groups, devices))
        own, other = np.concatenate([self.pairs, self.pairs[:, ::-1]]).T
        group_prior[own, group[other]] = math.log(groups)
        group_prior[np.arange(count), group] = math.log(count * groups) + 1
        device_prior[group[own], device[other]] = NEIGHBOURS_DEVICE
        device_prior[group, device] = -math.inf
        device_prior[group, device] = math.log1p(np.exp(device_prior).sum() / strays)
        return group_prior, device_prior

    def anywhere(self, groups: int) -> tuple[np.ndarray, np.ndarray]:
        """Good groups, with no idea of their devices."""
        group_prior, device_prior = self.near(np.zeros(len(self.units.work_ms), int), groups, 1)
        return group_prior, np.zeros_like(device_prior)

    def _grouped(self, device: np.ndarray, groups: int) -> np.ndarray:
        """Join units of one device along the largest tensors first. Noise makes each round differ."""
        count, work_ms = len(device), self.units.work_ms.min(1).tolist()
        sets, limit_ms = DisjointSets(count), self.rng.uniform(2, 8) * sum(work_ms) / groups
        largest_first = np.argsort(-self.cut_bytes * self.rng.lognormal(0, 0.5, len(self.pairs)))
        in_order = np.argsort(device, kind="stable")
        pairs = np.concatenate([self.pairs[largest_first], np.column_stack([in_order[:-1], in_order[1:]])])
        for a, b in pairs[device[pairs[:, 0]] == device[pairs[:, 1]]].tolist():
            a, b = sets.root(a), sets.root(b)
            is_small = work_ms[a] + work_ms[b] <= limit_ms or min(work_ms[a], work_ms[b]) < limit_ms / 50
            if count > groups and a != b and is_small:
                sets.join(a, b)
                work_ms[min(a, b)] = work_ms[a] + work_ms[b]
                count -= 1
        return np.unique(sets.roots(), return_inverse=True)[1]
