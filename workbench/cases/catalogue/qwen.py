"""The `qwen3.5-vision` case. Its default shapes are those of the public report Torch-FL #617."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from workbench.cases.case import Case
from workbench.cases.catalogue.patches import patch_samples
from workbench.cases.huggingface import hub
from workbench.cases.huggingface.pretrained import ATTENTIONS
from workbench.readers.checks import one_of, require, whole_number
from workbench.results.errors import InputError

# Depth, width, the width of a head, and the grid.
_PRESETS = {"full": (24, 1024, 64, ((1, 10, 28), (1, 6, 46))), "small": (4, 64, 16, ((1, 4, 6), (1, 2, 8)))}


def qwen_vision(
    paths: Sequence[Path],
    /,
    *,
    preset: Literal["full", "small"] = "full",
    depth: int | None = None,
    width: int | None = None,
    grid: Sequence[Sequence[int]] | None = None,
    length: int | None = None,
    attention: Literal["sdpa", "eager"] = "sdpa",
    samples: int = 1,
    checkpoint: str = "random",
    seed: int = 0,
) -> Case:
    usual_depth, usual_width, head, usual_grid = _PRESETS[one_of("preset", preset, tuple(_PRESETS))]
    one_of("attention", attention, ATTENTIONS)
    whole_number("samples", samples, most=1000)
    whole_number("seed", seed, least=0)
    if grid is not None and length is not None:
        raise InputError("grid and length both set the number of patches. Leave out one of the two.")
    if grid is None:
        grid = usual_grid
    grid = _checked_grid(grid) if length is None else _grid_of(length)

    if checkpoint == "random":
        width = usual_width if width is None else whole_number("width", width, most=8192, multiple=16)
        heads = width // math.gcd(head, width)
        shape = {"depth": usual_depth, "hidden_size": width, "intermediate_size": 4 * width, "num_heads": heads}
        notes = [f"The weights are random (seed {seed}), so they lack the outliers of trained ones."]
    else:
        if width is not None:
            raise InputError("A checkpoint fixes the width. Leave out width.")
        shape = _checkpoint_shape(str(checkpoint))
        notes = hub.provenance(str(checkpoint))
    if depth is not None:
        shape["depth"] = whole_number("depth", depth, most=256 if checkpoint == "random" else shape.get("depth", 27))

    require("transformers.models.qwen3_5.modeling_qwen3_5", "qwen3.5-vision")
    from workbench.cases.catalogue.qwen_tower import QwenTower

    tower = QwenTower.empty(shape, attention)
    inputs, input_notes = patch_samples(paths, tower.config, grid, count=samples)
    if checkpoint == "random":
        tower.randomize(seed)
    else:
        tower.fill(hub.weights_under(str(checkpoint), "visual." if "vision_config" in _config(checkpoint) else ""))
    return Case({"tower": tower}, inputs, notes=(*notes, *input_notes), freeze=True, task="embedding")


def _config(checkpoint: str) -> dict[str, Any]:
    return hub.read_config(str(checkpoint))[0]


def _checkpoint_shape(checkpoint: str) -> dict[str, Any]:
    config = _config(checkpoint)
    if not str(config.get("model_type")).startswith("qwen3_5"):
        raise InputError(
            f"{checkpoint} is a {config.get('model_type')} model, not Qwen3.5. Give it as the case itself."
        )
    return {key: value for key, value in config.get("vision_config", config).items() if key != "model_type"}


def _grid_of(length: int) -> list[list[int]]:
    """One image of this many patches, as near to square as can be."""
    blocks = whole_number("length", length, least=4, most=65536, multiple=4) // 4
    rows = max(n for n in range(1, math.isqrt(blocks) + 1) if blocks % n == 0)
    return [[1, 2 * rows, 2 * blocks // rows]]


def _checked_grid(grid: Any) -> list[list[int]]:
    triples = isinstance(grid, list | tuple) and all(isinstance(row, list | tuple) and len(row) == 3 for row in grid)
    if not grid or not triples:
        raise InputError(f"grid={grid!r} must list [frames, height, width] for each image, such as [[1,10,28]].")
    return [
        [
            whole_number("the grid's frames", frames, most=256),
            whole_number("the grid's height", height, most=1024, multiple=2),
            whole_number("the grid's width", width, most=1024, multiple=2),
        ]
        for frames, height, width in grid
    ]
