"""The sizes of a model's inputs that may vary, as plain values that can travel to a worker or be printed."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn

from workbench.graph.ir import Tensors
from workbench.numerics.layout import Layout, restride


@dataclass(frozen=True)
class Size:
    """A dimension of `scale * n + offset` elements, where n is from `low` to `high`, and the same for one `name`."""

    dim: int
    name: str
    low: int = 0
    high: int | None = None
    scale: int = 1
    offset: int = 0
    hint: Literal["", "AUTO", "DYNAMIC"] = ""  # Dim.AUTO and Dim.DYNAMIC leave it to the export to relate the sizes.

    def at(self, n: int) -> int:
        return self.scale * n + self.offset

    @property
    def bounds(self) -> str:
        low = max(1, self.at(self.low))
        return f"{low} or more" if self.high is None else f"{low} to {self.at(self.high)}"


Sizes = tuple[tuple[Size, ...], ...]  # for each input; empty for a model whose shapes are static
Values = Mapping[str, int]  # of n, by name


def each_size(sizes: Sizes) -> Iterator[tuple[int, Size]]:
    """With the position of its input."""
    return ((index, size) for index, own in enumerate(sizes) for size in own)


def values_of(sizes: Sizes, inputs: Tensors) -> dict[str, int]:
    return {size.name: (inputs[i].shape[size.dim] - size.offset) // size.scale for i, size in each_size(sizes)}


def spell_values(values: Values) -> str:
    return ", ".join(f"{name}={value}" for name, value in values.items())


def why_inputs_do_not_fit(sizes: Sizes, example: Tensors, inputs: Tensors, names: Sequence[str]) -> str:
    """Why a program that was exported on `example` does not take these inputs. Empty if it does."""
    if [(t.dim(), t.dtype) for t in inputs] != [(t.dim(), t.dtype) for t in example]:
        return "its tensors differ from the first sample's in their number, dimensions or dtypes"
    seen: dict[str, int] = {}
    for name, tensor, like, own in zip(names, inputs, example, sizes, strict=True):
        dynamic = {size.dim: size for size in own}
        for dim, length in enumerate(tensor.shape):
            said = f"dimension {dim} of {name} is {length}"
            if (size := dynamic.get(dim)) is None:
                if length != like.shape[dim]:
                    return f"{said}, but it is not dynamic, and so must be {like.shape[dim]}"
                continue
            n, rest = divmod(length - size.offset, size.scale)
            if n < size.low or (size.high is not None and n > size.high):
                return f"{said}, and its bounds are {size.bounds}"
            if rest or seen.setdefault(size.name, n) != n:
                return f"{said}, which does not go with {size.name}={seen.get(size.name, n)}"
    return ""


def resized(sizes: Sizes, inputs: Tensors, values: Values) -> Tensors:
    """Each input cut or repeated to these sizes, so that token ids, masks and the like keep their range."""
    made = []
    for tensor, own in zip(inputs, sizes, strict=True):
        order = Layout.of(tensor).order
        for size in own:
            tensor = tensor.index_select(size.dim, torch.arange(size.at(values[size.name])) % tensor.shape[size.dim])
        made.append(restride(tensor, Layout.dense(tensor.shape, tensor.dtype, order).stride) if own else tensor)
    return tuple(made)


def varying_sizes(calls: Sequence[Tensors]) -> Sizes:
    """The dimensions in which these calls differ, each up to its largest size."""
    names: dict[tuple[int, ...], str] = {}
    sizes = []
    for tensors in zip(*calls, strict=True):
        lengths = enumerate(zip(*(tensor.shape for tensor in tensors), strict=False))
        varying = [
            (dim, own, names.setdefault(own, f"n{len(names) or ''}")) for dim, own in lengths if len(set(own)) > 1
        ]
        # torch.export takes a size that can only be 1 or 2 for a constant.
        sizes.append(tuple(Size(dim, name, high=max(*own, 3), hint="AUTO") for dim, own, name in varying))
    return tuple(sizes) if names else ()


def dynamic_shapes(sizes: Sizes) -> tuple[dict[int, object] | None, ...]:
    """What torch.export takes, for each input."""
    roots: dict[str, Any] = {}

    def dim_of(size: Size) -> object:
        if size.hint:
            return getattr(torch.export.Dim, size.hint)(**_limits(size, size.at))
        root = roots.setdefault(size.name, torch.export.Dim(size.name, **_limits(size, int)))
        scaled = root if size.scale == 1 else root * size.scale
        return scaled + size.offset if size.offset else scaled

    return tuple({size.dim: dim_of(size) for size in own} or None for own in sizes)


def source_of(sizes: Sizes) -> str:
    """`dynamic_shapes(sizes)` as Python, for sizes that are all hints."""

    def spell(size: Size) -> str:
        limits = ", ".join(f"{key}={value}" for key, value in _limits(size, size.at).items())
        return f"{size.dim}: torch.export.Dim.{size.hint}({limits})"

    return f"[{', '.join('{' + ', '.join(map(spell, own)) + '}' if own else 'None' for own in sizes)}]"


def sizes_after_export(model: nn.Module, inputs: Tensors, sizes: Sizes) -> Sizes:
    """What an export makes of hints. It may fix a size, narrow its bounds, or tie it to another."""
    with torch.no_grad():
        program = torch.export.export(model, inputs, dynamic_shapes=(dynamic_shapes(sizes),))
    names: dict[object, str] = {}
    found = []
    for own, shape in zip(sizes, input_shapes(program), strict=True):
        kept = []
        for size in own:
            if isinstance(length := shape[size.dim], int) or length.node.expr.is_number:
                continue
            if size.hint and len((expression := length.node.expr).free_symbols) == 1:
                (symbol,) = expression.free_symbols
                free_name = f"{size.name}_" if size.name in names.values() else size.name
                name = names.setdefault(symbol, free_name)
                offset = int(expression.subs(symbol, 0))
                low, high = bounds_of(program, symbol)
                scale = int(expression.subs(symbol, 1)) - offset
                # Two is what an export says of a size that it has assumed nothing about, and it then takes 1 as well.
                if low <= 2:
                    low = -((offset - size.at(size.low)) // scale) if size.low else 0
                size = dataclasses.replace(size, name=name, low=low, high=high, scale=scale, offset=offset)
            kept.append(size)
        found.append(tuple(kept))
    return tuple(found)


def input_shapes(program: torch.export.ExportedProgram) -> list[Sequence[int | torch.SymInt]]:
    """Of each of the user's inputs. One that is no tensor has no dimensions."""
    values = {node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")}
    given = (spec.arg.name for spec in program.graph_signature.input_specs if spec.kind.name == "USER_INPUT")
    return [getattr(values[name], "shape", ()) for name in given]


def bounds_of(program: torch.export.ExportedProgram, symbol: object) -> tuple[int, int | None]:
    known = program.range_constraints.get(symbol)
    if not known:
        return 0, None
    return int(known.lower), int(known.upper) if known.upper.is_Integer else None


def _limits(size: Size, scaled: Callable[[int], int]) -> dict[str, int]:
    return {key: scaled(n) for key, n in (("min", size.low), ("max", size.high)) if n}
