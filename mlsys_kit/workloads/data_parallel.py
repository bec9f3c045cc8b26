"""Data-parallel training of a small classifier, with DistributedDataParallel and a DataLoader."""

import itertools
import time
from dataclasses import dataclass

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from mlsys_kit.hardware.seeding import seeded
from mlsys_kit.monitor import region
from mlsys_kit.workloads.shares import rank_and_count, shares

FEATURES, HIDDEN, CLASSES = 64, 256, 10


@dataclass(frozen=True)
class _Batches(Dataset):
    """This rank's part of each step's batch. Reading one takes `read_s`, as from a slow disk."""

    inputs: torch.Tensor
    labels: torch.Tensor
    read_s: float

    def __getitem__(self, step: int) -> tuple[torch.Tensor, torch.Tensor]:
        if self.read_s:
            time.sleep(self.read_s)
        return self.inputs[step % len(self.inputs)], self.labels[step % len(self.labels)]


class Training:
    """With `skew`, rank 0 takes that much more of each batch. The weights learned do not depend on it."""

    def __init__(
        self, batch: int = 4096, skew: float = 0.0, read_s: float = 0.0, workers: int = 0, device: str = "cpu"
    ) -> None:
        rank, ranks = rank_and_count()
        with seeded(0):
            inputs = torch.randn(8, batch, FEATURES)
            labels = (inputs @ torch.randn(FEATURES, CLASSES)).argmax(-1)
            layers = nn.Linear(FEATURES, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, HIDDEN), nn.ReLU()
            self.model = nn.Sequential(*layers, nn.Linear(HIDDEN, CLASSES)).to(device)
        edges = [round(batch * edge) for edge in itertools.accumulate(shares(ranks, skew), initial=0.0)]
        part = slice(edges[rank], edges[rank + 1])
        self.batches = _Batches(inputs[:, part].clone(), labels[:, part].clone(), read_s)
        self.replica = nn.parallel.DistributedDataParallel(self.model) if ranks > 1 else self.model
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.3)
        self.scale = ranks / batch  # the ranks' gradients are averaged, however uneven their parts
        self.workers, self.device = workers, torch.device(device)

    def run(self, steps: int) -> torch.Tensor:
        """This rank's loss at each step."""
        options = {"num_workers": self.workers, "pin_memory": self.device.type == "cuda"}
        losses = []
        for batch in DataLoader(self.batches, batch_size=None, sampler=range(steps), **options):  # type: ignore[arg-type]
            inputs, labels = (tensor.to(self.device, non_blocking=True) for tensor in batch)
            with region("forward"):
                loss = nn.functional.cross_entropy(self.replica(inputs), labels, reduction="sum") * self.scale
            with region("backward"):
                loss.backward()
            with region("update"):
                self.optimizer.step()
                self.optimizer.zero_grad()
            losses.append(loss.detach())
        return torch.stack(losses)
