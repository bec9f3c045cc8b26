"""The paper's two networks: a grouper that sorts units into groups, and a placer that gives each a device."""

import math
import zlib

import numpy as np
import torch
from torch import Tensor, nn

from mlsys_kit.placement.problem import Problem
from mlsys_kit.placement.units import Units, neighbours

HIDDEN = 64
KIND_SLOTS = 16
WAVES = 8


def features(problem: Problem, units: Units) -> Tensor:
    """[unit, feature]: its kinds of op, its time and sizes, and where it and its neighbours are."""
    t, count = problem.tables, len(units.work_ms)
    kinds = np.zeros((count, KIND_SLOTS))
    kinds[units.of_op, [zlib.crc32(problem.ops[i].kind.encode()) % KIND_SLOTS for i in t.listed]] = 1
    output_bytes = np.bincount(units.of_op[t.source], t.size_bytes, count)
    sizes = np.log1p(np.column_stack([1e3 * units.work_ms.min(1), output_bytes, units.held_bytes]))
    sizes = (sizes - sizes.mean(0)) / (sizes.std(0) + 1e-6)
    # Adjacency, at a width that does not grow with the graph: positions as waves, averaged over neighbours.
    phases = np.linspace(0, math.pi, count)[:, None] * np.geomspace(1, max(count / 2, 1), WAVES)
    position = np.hstack([np.sin(phases), np.cos(phases)])
    earlier, later, _ = neighbours(t, units).T
    around = []
    for own, other in ((earlier, later), (later, earlier)):
        total = np.zeros_like(position)
        np.add.at(total, own, position[other])
        around.append(total / np.bincount(own, minlength=count).clip(1)[:, None])
    return torch.tensor(np.hstack([kinds, sizes, position, *around]), dtype=torch.float32)


class Policy(nn.Module):
    """Gives log-probabilities of a group for each unit, and of a device for each group.

    The placer reads the groups as the grouper expects them to be, not as they were drawn, and it is not fed
    its own choices. So one pass through the networks serves any number of samples.
    """

    features: Tensor

    def __init__(self, features: Tensor, group_prior: Tensor, device_prior: Tensor) -> None:
        """The priors, [unit, group] and [group, device], are added to the logits: a warm start, or 0."""
        super().__init__()
        (groups, devices), width = device_prior.shape, features.shape[1]
        self.register_buffer("features", features)
        self.group_prior, self.device_prior = nn.Parameter(group_prior), nn.Parameter(device_prior)
        self.grouper = nn.Sequential(nn.Linear(width, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, groups))
        self.encoder = nn.LSTM(width, HIDDEN // 2, bidirectional=True)
        self.decoder = nn.LSTM(HIDDEN, HIDDEN)
        self.placer = nn.Linear(2 * HIDDEN, devices)

    def forward(self) -> tuple[Tensor, Tensor]:
        groups = (self.grouper(self.features) + self.group_prior).log_softmax(1)  # [unit, group]
        members = groups.detach().exp().T
        embeddings = members @ self.features / (members.sum(1, keepdim=True) + 1e-6)  # [group, feature]
        memory, _ = self.encoder(embeddings)  # [group, hidden]
        states, _ = self.decoder(memory)
        context = (states @ memory.T / math.sqrt(HIDDEN)).softmax(1) @ memory
        logits = self.placer(torch.cat([states, context], 1)) + self.device_prior  # [group, device]
        return groups, logits.log_softmax(1)
