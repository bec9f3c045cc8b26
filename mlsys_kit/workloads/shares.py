"""How an application divides its work between ranks."""

import torch.distributed as dist


def rank_and_count() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def shares(ranks: int, skew: float) -> list[float]:
    """Rank 0 takes 1 + `skew` times an even share, and the others split the rest."""
    if ranks == 1:
        return [1.0]
    first = (1 + skew) / ranks
    if not 0 < first < 1:
        raise ValueError(f"With {ranks} ranks, skew must lie between -1 and {ranks - 1}, not {skew}")
    return [first] + [(1 - first) / (ranks - 1)] * (ranks - 1)
