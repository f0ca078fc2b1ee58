"""Makes `FileNode`s of a flat list of operations, as the formats of mobile and edge engines have.

Such a file prepares a weight with operations of its own, which widen or dequantize it. Engines choose their kernels by
that, so those operations are never tapped or cut off: they are part of each node that reads the weight.
"""

from __future__ import annotations

import graphlib
import hashlib
import os
import re
import shutil
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from workbench.formats.graph import FileNode
from workbench.graph.ir import Site
from workbench.results.errors import UnavailableError


@dataclass(frozen=True, eq=False)
class Operation:
    op: str
    name: str
    module: str
    inputs: tuple[str, ...]  # in the operator's own order. One that is left out is empty.
    outputs: tuple[str, ...]
    parsed: Any = field(repr=False)


@dataclass(frozen=True)
class OperatorKinds:
    """A format's names of the operators for which each field of `FileNode` is true."""

    reads_only_shapes: Collection[str] = ()
    moves_values: Collection[str] = ()
    jumps: Collection[str] = ()
    is_product: Collection[str] = ()
    reads_settings: Collection[str] = ()


def nodes_of(
    operations: Sequence[Operation], weights: Collection[str], outputs: Collection[str], kinds: OperatorKinds
) -> list[FileNode]:
    """Each node's `parsed` lists its operations: those that prepare its weights, and then its own."""
    prepared: dict[str, tuple[Operation, ...]] = dict.fromkeys(["", *weights], ())
    seen = Counter[tuple[str, str]]()
    nodes = []
    for operation in _in_order(operations):
        steps = (*dict.fromkeys(step for name in operation.inputs for step in prepared.get(name, ())), operation)
        if all(name in prepared for name in operation.inputs) and not any(n in outputs for n in operation.outputs):
            prepared.update(dict.fromkeys(operation.outputs, steps))
            continue
        made = {"", *(name for step in steps for name in step.outputs)}
        read = (name for step in reversed(steps) for name in step.inputs if name not in made)
        place = operation.op, operation.module
        nodes.append(
            FileNode(
                operation.op,
                operation.name,
                Site(*place, seen[place]),
                inputs=tuple(dict.fromkeys(read)),
                outputs=operation.outputs,
                parsed=steps,
                **{kind: operation.op in names for kind, names in vars(kinds).items()},  # type: ignore[arg-type]
            )
        )
        seen[place] += 1
    return nodes


def operations_of(nodes: Iterable[FileNode]) -> list[Operation]:
    """Each once, in an order in which they can be computed."""
    return list(dict.fromkeys(step for node in nodes for step in node.parsed))


def lowest_bits(dtype: str) -> int:
    """Those of each level in a byte of a weight, such as "int4". It is 0 where levels do not fill a byte evenly."""
    width = re.search(r"\d+", dtype)
    if not width or int(width[0]) not in (1, 2, 4, 8):
        return 0
    return sum(1 << shift for shift in range(0, 8, int(width[0])))


def save_beside(own: Path, content: bytes, weights: bytes | Path | None = None) -> Path:
    """A file of the same format, named by its content. Its .bin holds `weights`, or is the same as that file."""
    digest = hashlib.sha256(content)
    if isinstance(weights, bytes):
        digest.update(weights)
    path = own.with_name(digest.hexdigest()[:16] + own.suffix)
    if path.exists():
        return path
    if isinstance(weights, bytes):
        path.with_suffix(".bin").write_bytes(weights)
    elif weights:
        try:
            os.link(weights, path.with_suffix(".bin"))
        except OSError:  # Some file systems have no links.
            shutil.copyfile(weights, path.with_suffix(".bin"))
    path.write_bytes(content)
    return path


def _in_order(operations: Sequence[Operation]) -> Sequence[Operation]:
    made_by = {name: index for index, operation in enumerate(operations) for name in operation.outputs}
    needs = {index: [made_by[n] for n in each.inputs if n in made_by] for index, each in enumerate(operations)}
    if all(earlier < index for index in needs for earlier in needs[index]):
        return operations
    try:
        return [operations[index] for index in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError:
        raise UnavailableError("the file's nodes depend on each other in a circle") from None
