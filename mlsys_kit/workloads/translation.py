"""Two translation models, each with the split over devices that an expert would choose."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

State = tuple[Tensor, Tensor]


class Embedding(nn.Embedding):
    def forward(self, words: Tensor) -> Any:  # [step, batch] -> a [batch, width] for each step
        return super().forward(words).unbind()


class Attention(nn.Module):
    """Dot-product attention over the encoder's outputs, mixed with the decoder's state."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.mix = nn.Linear(2 * width, width)

    def forward(self, state: Tensor, memory: Tensor) -> Tensor:  # [batch, width], [batch, step, width]
        context = nn.functional.scaled_dot_product_attention(state[:, None], memory, memory)
        return self.mix(torch.cat([state, context.flatten(1)], 1)).tanh()


class Softmax(nn.Module):
    """The loss of each position's scores over the whole vocabulary."""

    def __init__(self, width: int, words: int) -> None:
        super().__init__()
        self.scores = nn.Linear(width, words)

    def forward(self, x: Tensor, wanted: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self.scores(x), wanted)


class NMT(nn.Module):
    """An LSTM encoder and decoder with attention, unrolled so that every cell is an op. Returns the loss.

    The defaults are the sizes that are usual for WMT14.
    """

    def __init__(self, layers: int = 2, width: int = 1024, words: int = 32_000) -> None:
        super().__init__()
        self.source_embedding, self.target_embedding = (Embedding(words, width) for _ in range(2))
        self.encoder, self.decoder = (
            nn.ModuleList(nn.LSTMCell(width, width) for _ in range(layers)) for _ in range(2)
        )
        self.attention, self.softmax = Attention(width), Softmax(width, words)

    def forward(self, source: Tensor, target: Tensor, wanted: Tensor) -> Tensor:  # each [step, batch]
        states: list[State | None] = [None] * len(self.encoder)

        def advance(stack: nn.ModuleList, x: Tensor) -> Tensor:
            for depth, cell in enumerate(stack):
                x, _ = states[depth] = cell(x, states[depth])
            return x

        memory = torch.stack([advance(self.encoder, x) for x in self.source_embedding(source)], 1)
        losses = [
            self.softmax(self.attention(advance(self.decoder, x), memory), words)
            for x, words in zip(self.target_embedding(target), wanted.unbind(), strict=True)
        ]
        return torch.stack(losses).mean()

    def example(self, batch: int = 64, steps: int = 40) -> tuple[Tensor, ...]:
        table = self.source_embedding
        return tuple(
            torch.randint(table.num_embeddings, (steps, batch), device=table.weight.device) for _ in range(3)
        )

    def expert(self, devices: Sequence[str]) -> dict[str, str]:
        """A layer per device, and embeddings with the first. Attention and the softmax get the devices that
        are left over, or else share the last layer's."""
        layers = len(self.encoder)
        spare = [*devices[layers:], devices[-1], devices[-1]]
        of_layer = [devices[depth * min(len(devices), layers) // layers] for depth in range(layers)]
        split = {
            f"{stack}.{n}": device for stack in ("encoder", "decoder") for n, device in enumerate(of_layer)
        }
        embeddings = dict.fromkeys(["source_embedding", "target_embedding"], devices[0])
        return {**split, **embeddings, "attention": spare[0], "softmax": spare[1], "": spare[0]}


class Transformer(nn.Module):
    """An encoder and a decoder, by default of the "base" size. Returns the loss."""

    def __init__(self, layers: int = 6, width: int = 512, words: int = 32_000, longest: int = 256) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, width)
        self.positions = nn.Parameter(torch.randn(longest, 1, width))
        self.encoder, self.decoder = (
            nn.ModuleList(block(width, max(width // 64, 1), 4 * width, dropout=0.0) for _ in range(layers))
            for block in (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)
        )
        self.softmax = Softmax(width, words)

    def forward(self, source: Tensor, target: Tensor, wanted: Tensor) -> Tensor:  # each [step, batch]
        memory, x = (self.embedding(words) + self.positions[: len(words)] for words in (source, target))
        for block in self.encoder:
            memory = block(memory)
        mask = nn.Transformer.generate_square_subsequent_mask(len(x), x.device)
        for block in self.decoder:
            x = block(x, memory, mask, tgt_is_causal=True)
        return self.softmax(x.flatten(0, 1), wanted.flatten())

    def example(self, batch: int = 64, steps: int = 40) -> tuple[Tensor, ...]:
        table = self.embedding
        return tuple(
            torch.randint(table.num_embeddings, (steps, batch), device=table.weight.device) for _ in range(3)
        )

    def expert(self, devices: Sequence[str]) -> dict[str, str]:
        """Runs of consecutive blocks, as a pipeline would have them."""
        blocks = [f"{stack}.{n}" for stack in ("encoder", "decoder") for n in range(len(self.encoder))]
        split = {block: devices[index * len(devices) // len(blocks)] for index, block in enumerate(blocks)}
        return {**split, "softmax": devices[-1], "": devices[0]}
