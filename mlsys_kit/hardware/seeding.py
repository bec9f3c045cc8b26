"""Repeatable random numbers that leave the user's own as they were."""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds the CPU's generator for a while. `torch.manual_seed` would also reseed every GPU's, for good."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
