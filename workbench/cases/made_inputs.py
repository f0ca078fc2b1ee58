"""Makes inputs for a file from what it declares. Its nodes and the usual names tell which values are valid."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from workbench.formats.protocol import ModelFile, Port
from workbench.graph.ir import Tensors
from workbench.graph.sizes import Size, Sizes, each_size
from workbench.results.errors import InputError

_CACHE = re.compile(r"past|cache|(^|[._])kv([._]|$)", re.IGNORECASE)
_DERIVED = re.compile(r"(?:(\d{1,4}) ?\* ?)?([A-Za-z]\w{0,30})(?: ?([+-] ?\d{1,4}))?", re.ASCII)  # 2*n + 1
_SEED = 0x1A9_0175
MOST_ELEMENTS = 1 << 30  # A file can declare any size.
_FEW = 4  # A float input with no more elements is taken for a setting, such as a speed or a temperature.


@dataclass(frozen=True)
class Guess:
    """How long to make the sizes that a file leaves open, and whether its floats may be negative."""

    length: int  # of a sequence
    side: int  # of an image
    signal: int  # of a sound
    positive: bool = False


# The first that the file takes is used. Many a model works on one size only, or needs its input above some size.
GUESSES = (Guess(16, 64, 16), Guess(128, 224, 8000), Guess(16, 64, 16, True), Guess(128, 224, 8000, True))


def open_sizes(file: ModelFile) -> Sizes:
    """Those that may take any value. A cache's length and an image's channels are not among them."""
    return tuple(
        tuple(_size(dim, declared) for dim, declared in enumerate(shape) if isinstance(declared, str))
        for shape in _settled_shapes(file)
    )


def first_sizes(file: ModelFile, guess: Guess) -> dict[str, int]:
    values: dict[str, int] = {}
    for index, size in each_size(open_sizes(file)):
        port = file.inputs[index]
        rank = len(port.shape or ())
        is_float = "float" in port.dtype
        if "batch" in size.name.lower() or (size.dim == 0 and rank > 1):
            length = 1
        elif rank == 4 and (is_float or port.dtype == "uint8") and "mask" not in port.name:
            length = guess.side
        elif is_float and rank <= 2:
            length = guess.signal
        else:
            length = guess.length
        values[size.name] = min(length, values.get(size.name, length))
    return values


def made_sample(file: ModelFile, values: Mapping[str, int], guess: Guess) -> Tensors:
    """Seeded, so that the same file gets the same inputs. `values` are those of its `open_sizes`."""
    shapes = [
        [size if isinstance(size, int) else _length(_size(dim, size), values) for dim, size in enumerate(shape)]
        for shape in _settled_shapes(file)
    ]
    if sum(math.prod(max(1, size) for size in shape) for shape in shapes) > MOST_ELEMENTS:
        raise InputError(f"{file.path.name} declares inputs that are too large to make. Pass yours with --input.")
    length = next((shape[-1] for port, shape in zip(file.inputs, shapes, strict=True) if _holds_tokens(port)), 1)
    random = torch.Generator().manual_seed(_SEED)
    sample = []
    for index, (port, shape) in enumerate(zip(file.inputs, shapes, strict=True)):
        tensor = torch.empty_permuted(
            shape, port.dim_order or list(range(len(shape))), dtype=getattr(torch, port.dtype)
        )
        limit = index_limit(file, index)
        sample.append(tensor.copy_(_values(port, tensor, limit, length, guess, random)))
    return tuple(sample)


def _values(
    port: Port, like: torch.Tensor, limit: int | None, length: int, guess: Guess, random: torch.Generator
) -> torch.Tensor:
    """`limit` is the size of the table that they index, and `length` that of the file's sequence of tokens."""
    name, shape = port.name.lower(), like.shape
    if "mask" in name:
        return torch.ones(shape)
    if "position" in name and shape and not like.is_floating_point():
        return torch.arange(shape[-1]).remainder(limit or max(1, shape[-1])).expand(shape)
    if _CACHE.search(name) or (like.dtype == torch.bool and like.numel() == 1):
        return torch.zeros(shape)
    if like.is_floating_point() or like.is_complex():
        if guess.positive or like.numel() <= _FEW:
            return 0.5 + torch.rand(shape, generator=random) / 2
        return torch.randn(shape, generator=random)
    if limit:
        return torch.randint(min(limit, torch.iinfo(like.dtype).max + 1), shape, generator=random)
    if re.search(r"len(s|gths?)?$", name) and len(shape) <= 1:
        return torch.full(shape, length)
    if like.dtype in (torch.uint8, torch.int8):  # Those are pixels, or quantized values.
        return torch.randint(torch.iinfo(like.dtype).min, torch.iinfo(like.dtype).max + 1, shape, generator=random)
    return torch.randint(2, shape, generator=random)


def tokens_index(file: ModelFile) -> int | None:
    """The position of the input that takes token ids."""
    found = [index for index, port in enumerate(file.inputs) if _holds_tokens(port)]
    named = [index for index in found if re.search("input_ids|tokens", file.inputs[index].name)]
    return next(iter(named or found), None)


def index_limit(file: ModelFile, index: int) -> int | None:
    """The size of the smallest table in which this input's values are looked up."""
    graph = file.graph
    if graph is None or "int" not in file.inputs[index].dtype:
        return None
    holders, limits = {graph.inputs[index]}, []
    for node in graph.nodes:
        if holders.isdisjoint(node.inputs):
            continue
        if node.moves_values and node.inputs[0] in holders:
            holders.update(node.outputs)
        limits += [rows for indices, rows in graph.index_limits(node).items() if indices in holders]
    return min(limits, default=None)


def _settled_shapes(file: ModelFile) -> list[list[int | str]]:
    """The inputs' shapes, with a number for each open size that can have only one value."""
    has_cache = any(map(is_cache, file.inputs))
    tokens = next((port.shape for port in file.inputs if _holds_tokens(port)), None)
    shapes = []
    for port in file.inputs:
        shape = list(port.shape or ())
        is_mask = "mask" in port.name
        for dim, declared in enumerate(shape):
            if isinstance(declared, int):
                continue
            if is_cache(port) and dim > 0 and "batch" not in declared.lower():
                shape[dim] = 0
            elif has_cache and tokens and is_mask and re.search("past|total", declared):
                shape[dim] = tokens[1]  # A mask covers the new tokens and the cache, which is empty.
            elif not is_mask and _counts_channels(shape, dim):
                shape[dim] = 3
        shapes.append(shape)
    return shapes


def _counts_channels(shape: list[int | str], dim: int) -> bool:
    if len(shape) != 4:
        return False
    if any("channel" in str(size).lower() for size in shape):
        return "channel" in str(shape[dim]).lower()
    is_channels_last = isinstance(shape[-1], int) and shape[-1] <= 4
    return dim == 1 and not is_channels_last


def _length(size: Size, values: Mapping[str, int]) -> int:
    return max(0, size.at(values[size.name]))


def _size(dim: int, declared: str) -> Size:
    """Sizes with no name are taken to be equal if they have the same place among their tensors' dimensions."""
    derived = _DERIVED.fullmatch(declared)
    if derived is None:
        return Size(dim, f"dim{dim}", low=1, hint="AUTO")
    scale, name, offset = derived.groups()
    return Size(
        dim, name, low=1, scale=max(1, int(scale or 1)), offset=int((offset or "0").replace(" ", "")), hint="AUTO"
    )


def is_cache(port: Port) -> bool:
    return bool(_CACHE.search(port.name)) and len(port.shape or ()) >= 3


def _holds_tokens(port: Port) -> bool:
    return port.dtype in ("int32", "int64") and len(port.shape or ()) == 2 and "mask" not in port.name
