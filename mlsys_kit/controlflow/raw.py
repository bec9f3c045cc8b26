"""A tensor as plain bytes, for a file or another process. Its strides survive: some kernels expect them."""

from typing import Any, NamedTuple

import torch


class Form(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def of(tensor: torch.Tensor) -> "Form":
        return Form(tensor.shape, tensor.stride(), tensor.dtype)

    def empty(self, **options: Any) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, **options)


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor or a copy, with no gaps or repeats in its memory."""
    plain = tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()
    return tensor.detach() if plain else tensor.detach().clone()


def memory(tensor: torch.Tensor) -> torch.Tensor:
    """The bytes of a dense tensor, shared with it."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
