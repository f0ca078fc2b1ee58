"""What `following` does for our own graph, on the nodes of a file."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

import torch

from workbench.execution.reference.nodes import NodeReferences
from workbench.formats.arrays import to_tensor
from workbench.formats.graph import FileNode, NotComputable, Value, Values
from workbench.graph.arithmetic.reference import Floors
from workbench.graph.ir import Tensors
from workbench.judging.taps.crossings import has_jumped
from workbench.judging.verdict.measurements import Following
from workbench.numerics.assessment import assess
from workbench.numerics.formats import is_narrow, roundoff
from workbench.numerics.layout import as_real
from workbench.numerics.metrics import difference

# A file's inner values have no measured floor. Sound engines stay within this many roundings of them, RMS.
_MOST_ROUNDINGS, _MOST_NARROW_ROUNDINGS = 2000, 100


class NodeFollower:
    """Computes the file exactly, but takes the engine's result at each jump and each excused node."""

    def __init__(self, references: NodeReferences, inputs: Sequence[Value]) -> None:
        self.references = references
        self.graph = references.graph
        self.narrow = references.narrow
        self.values = Values(self.graph, inputs)
        self.crossed = ""
        self.has_strayed = False  # The engine reached one of those nodes with other operands than ours.

    def advance(
        self, node: FileNode, given: Mapping[str, Value], results: Sequence[Value], *, is_excused: bool
    ) -> None:
        """`given` and `results` are the engine's."""
        own = self.values.inputs_of(node)
        try:
            exact = self.references.compute(node, own)
        except NotComputable:  # That leaves the check incomplete, so it can excuse nothing.
            exact = list(results)
        if not node.can_be_tapped or any(isinstance(value, list) for value in given.values()):
            self.values.advance(node, exact)
            return

        operands = [
            (to_tensor(given[name]), to_tensor(own[name])) for name in node.inputs if name in self.graph.varying
        ]
        result = to_tensor(results[-1])
        takes_floats = any(theirs.is_floating_point() for theirs, _ in operands)
        is_jump = takes_floats and (node.jumps or not result.is_floating_point())
        if not is_jump and not is_excused:
            self.values.advance(node, exact)
            return
        self.has_strayed |= not all(self._is_near(*pair) for pair in operands)
        if is_jump and not self.crossed and has_jumped((result, to_tensor(exact[-1])), operands, result.dtype):
            self.crossed = str(node)
        self.values.advance(node, results)

    def result(self, outputs: Tensors, followed: Tensors, floors: Floors) -> Following:
        """The engine's outputs are held against ours, with as much room as the model's floors give."""
        ratio, is_far = 0.0, self.has_strayed
        for output, ours, floor in zip(outputs, followed, floors, strict=False):
            if as_real(ours).shape != floor.expected.shape:
                return Following(self.crossed, is_lost=True)
            found = assess(output, dataclasses.replace(floor, expected=as_real(ours).to(floor.expected.dtype)))
            ratio = max(ratio, found.ratio)
            is_far = is_far or found.status not in ("ok", "elevated")
        return Following(self.crossed, ratio, is_far)

    def _is_near(self, theirs: torch.Tensor, ours: torch.Tensor) -> bool:
        if theirs.shape != ours.shape:
            return False
        dtype = max(theirs.dtype, self.narrow or theirs.dtype, key=roundoff)
        roundings = _MOST_NARROW_ROUNDINGS if is_narrow(dtype) else _MOST_ROUNDINGS
        return not difference(theirs, ours).error > roundings * roundoff(dtype)
