"""A made-up clip from two cameras, whose true depths are known: discs that drift over a floor."""

import io

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

SHIFTS = 32  # the shifts that are tried: 0 to 31 pixels
SCALE = 2  # the cameras have this many times the resolution that depth is computed at
_DISCS = ((0.25, 0.35, 0.2, 14), (0.7, 0.3, 0.16, 20), (0.45, 0.62, 0.22, 27))  # x, y, radius and shift


class Clip(Dataset[Tensor]):
    """Holds colour PNG files. An item is a frame's right and left image, in grey: [2, height, width]."""

    def __init__(self, frames: int = 8, height: int = 144, width: int = 192, seed: int = 0) -> None:
        rng, size = np.random.default_rng(seed), (SCALE * height, SCALE * (width + SHIFTS))
        textures = [_texture(rng, *size) for _ in range(1 + len(_DISCS))]
        scenes = [_scene(textures, frame / frames) for frame in range(frames)]
        self.files = [
            [
                _photograph(view[:, : SCALE * width], exposure, rng)
                for view, exposure in ((right, 1), (left, 0.8))
            ]
            for right, left, _ in scenes
        ]
        self.truth = torch.tensor(
            np.stack([shifts[::SCALE, : SCALE * width : SCALE] for *_, shifts in scenes])
        )

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, frame: int) -> Tensor:
        images = [Image.open(io.BytesIO(file)).convert("L").reduce(SCALE) for file in self.files[frame]]
        return torch.from_numpy(np.stack([np.asarray(image, np.float32) for image in images]))


def _texture(rng: np.random.Generator, height: int, width: int) -> np.ndarray:
    """Blotches of one colour, so faint in places that a window alone cannot be matched."""

    def blotches(side: int) -> np.ndarray:
        coarse = rng.normal(size=(height // side + 2, width // side + 2)).astype(np.float32)
        return np.asarray(Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC))

    return rng.uniform(70, 190, 3) + (blotches(5) * (3 + 7 * np.abs(blotches(70))))[..., None]


def _scene(textures: list[np.ndarray], moment: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The right view, the left view, and the right view's shifts. Nearer layers are painted later."""
    height, width, _ = textures[0].shape
    y, x = np.indices((height, width))
    right, left, shifts = textures[0].copy(), textures[0].copy(), 2 + 9 * y // height
    left[y, (x + SCALE * shifts) % width] = right
    for number, (texture, (across, down, radius, shift)) in enumerate(zip(textures[1:], _DISCS, strict=True)):
        centre = (0.85 * across + 0.1 * moment * (-1) ** number) * width
        inside = np.hypot(x - centre, y - down * height) < radius * height
        right[inside], shifts[inside] = texture[inside], shift
        left[y[inside], (x[inside] + SCALE * shift) % width] = texture[inside]
    return right, left, shifts


def _photograph(view: np.ndarray, exposure: float, rng: np.random.Generator) -> bytes:
    file, noisy = io.BytesIO(), exposure * view + rng.normal(0, 8, view.shape)
    Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).save(file, "png", compress_level=1)
    return file.getvalue()
