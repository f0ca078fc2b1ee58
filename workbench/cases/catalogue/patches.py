"""Inputs for towers such as Qwen's, which take the patches of several images packed into one sequence."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import torch
from PIL import Image

from workbench.cases.inputs import PHOTO_NOTE, normalised, read_samples
from workbench.readers.images import is_image, open_image, pixels, sample_photo
from workbench.results.errors import InputError


class PatchConfig(Protocol):
    patch_size: int
    spatial_merge_size: int


def patch_samples(
    paths: Sequence[Path],
    config: PatchConfig,
    grid: Sequence[Sequence[int]],
    *,
    count: int = 1,
    mean: Sequence[float] = (0.5,),
    std: Sequence[float] = (0.5,),
) -> tuple[list[tuple[torch.Tensor, ...]], list[str]]:
    """Samples of (pixel_values, grid_thw), and notes. Each picture fills every image of the grid."""

    def sample(image: Image.Image) -> tuple[torch.Tensor, ...]:
        rows = []
        for frames, height, width in grid:
            picture = normalised(pixels(image, height * config.patch_size, width * config.patch_size), mean, std)
            rows += [_patches(picture, config)] * frames
        return torch.cat(rows), torch.tensor(grid)

    if paths and all(map(is_image, paths)):
        return [sample(open_image(path)) for path in paths], []
    photo = open_image(sample_photo())
    if paths:
        example = dict(zip(("pixel_values", "grid_thw"), sample(photo), strict=True))
        samples, notes = read_samples(paths, example)
        for values, sizes in samples:
            needed = (int(sizes.prod(-1).sum()), example["pixel_values"].shape[1])
            if values.shape != needed:
                raise InputError(f"pixel_values has shape {tuple(values.shape)}, but its grid_thw needs {needed}.")
        return samples, notes
    # Further samples turn the photo by equal steps.
    return [sample(photo.rotate(360 * i / count, Image.Resampling.BICUBIC)) for i in range(count)], [PHOTO_NOTE]


def _patches(picture: torch.Tensor, config: PatchConfig) -> torch.Tensor:
    """One row for each patch. Patches that will be merged are neighbours, and the picture fills every frame."""
    patch, merge = config.patch_size, config.spatial_merge_size
    blocks = picture.unflatten(2, (-1, merge, patch)).unflatten(1, (-1, merge, patch))
    rows = blocks.permute(1, 4, 2, 5, 0, 3, 6).reshape(-1, 3, 1, patch, patch)
    return rows.expand(-1, -1, getattr(config, "temporal_patch_size", 1), -1, -1).flatten(1)
