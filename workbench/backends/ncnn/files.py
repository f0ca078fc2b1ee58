"""Calls a user's own ncnn files. Every array has its batch in front, which ncnn keeps apart from its dimensions."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from workbench.backends.converted import ArrayProgram
from workbench.formats.ncnn.layers import Layer, Shape, shape_wanted, takes
from workbench.formats.protocol import ModelFile
from workbench.results.errors import InputError

if TYPE_CHECKING:
    from ncnn import Extractor, Net


def file_caller(net: Net) -> ArrayProgram:
    import ncnn

    blobs = {blob.name for blob in net.blobs()}
    outputs = [f"out{i}" for i in range(len(blobs)) if f"out{i}" in blobs] if "out0" in blobs else net.output_names()

    def run(*arrays: np.ndarray) -> list[np.ndarray]:
        results = []
        with net.create_extractor() as extractor:
            for name, x in zip(net.input_names(), arrays, strict=True):
                extractor.input(name, ncnn.Mat(x, batch_index=0).clone())
            for name in outputs:
                status, mat = extractor.extract(name)
                if status:
                    raise RuntimeError(f"ncnn gives the status {status} for an output")
                # A detector gives an empty Mat when it finds nothing.
                results.append(np.zeros((1, 0), "float32") if mat.empty() else mat.numpy(batch_index=0).copy())
        return results

    return run


def with_shapes_checked(run: ArrayProgram, file: ModelFile, load: Callable[[], Net]) -> ArrayProgram:
    """It raises InputError for inputs that do not fit. A net of its own finds that out, layer by layer."""
    checked = set()

    def checking(*arrays: np.ndarray) -> list[np.ndarray]:
        if (shapes := tuple(x.shape for x in arrays)) not in checked:
            _check_shapes(load(), file, arrays)
            checked.add(shapes)
        return run(*arrays)

    return checking


def _check_shapes(net: Net, file: ModelFile, arrays: tuple[np.ndarray, ...]) -> None:
    import ncnn

    given = " and ".join(str(list(x.shape)) for x in arrays)
    if not all(2 <= x.ndim <= 5 and x.size for x in arrays):
        raise InputError(f"ncnn takes a batch of arrays with one to four dimensions, and got {given}.")
    shapes: dict[str, Shape | None] = {}
    with net.create_extractor() as extractor:
        extractor.set_light_mode(False)
        for name, x in zip(net.input_names(), arrays, strict=True):
            extractor.input(name, ncnn.Mat(x, batch_index=0).clone())
        for layer in file.parsed.layers:
            got = [shapes[name] or () for name in layer.inputs]
            if all(got) and takes(layer, got):
                shapes.update((name, _shape_of(extractor, name)) for name in layer.outputs)
            if any(shapes.get(name) is None for name in layer.outputs):
                raise InputError(f"With inputs of the shape {given}, {_misfit(layer, got)}.")


def _shape_of(extractor: Extractor, name: str) -> Shape | None:
    status, mat = extractor.extract(name)
    if status:
        return None
    return () if mat.empty() else mat.numpy(batch_index=0).shape[1:]


def _misfit(layer: Layer, shapes: list[Shape]) -> str:
    got = f"the {layer.kind} layer {layer.name} gets {' and '.join(str(list(shape)) for shape in shapes)}"
    if wanted := shape_wanted(layer):
        return f"{got}, where its weights fit [{', '.join('any' if size is None else str(size) for size in wanted)}]"
    return f"{got}, which it cannot take"
