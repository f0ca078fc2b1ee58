"""Computes a file beside an engine's run, and takes the engine's side of each jump.

One rounding can tip a value over a quantization level or a threshold, and all that follows then differs. But from one
jump to the next a file is continuous. So the values at the jumps are its borders, and each stretch between them is
judged on what it really got. Tapping only those leaves an engine's fusions as they are.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from workbench.execution.reference.nodes import NodeReferences, in_8_bits, is_within_a_level
from workbench.formats.arrays import is_float, to_tensor
from workbench.formats.graph import FileNode, Value, Values
from workbench.formats.protocol import ModelFile
from workbench.numerics.formats import is_narrow, parse_dtype, roundoff
from workbench.numerics.jumps import has_jumped
from workbench.numerics.layout import as_real
from workbench.numerics.metrics import rms
from workbench.numerics.noise import LENGTH

# A stretch needs no further test if it is within so many roundings, RMS. Its worst element may be ten times that.
_ROUNDINGS, _NARROW_ROUNDINGS, _WORST_OVER_RMS = 200, 8, 10
# Beyond that, trials move every result by up to so many roundings, and the engine gets this margin over them.
_SHAKE, _NARROW_SHAKE, _TRIALS, _MARGIN = 8, 2, 2, 3
_FAR = 10  # times what is allowed. Sound operators do not add up to this.
_BLIND = 0.05  # Where more than this share of a value is allowed, its stretch tells nothing of the engine.
_MASK = -1e4  # From here down, a value says nothing of the scale of the others.


@dataclass(frozen=True)
class Stray:
    """A value that is further from the reference's than rounding explains."""

    error: float  # as a share of its size
    excess: float  # as a multiple of what is allowed

    @property
    def is_far(self) -> bool:
        return self.excess > _FAR


@dataclass(frozen=True)
class Followed:
    outputs: Mapping[str, Value]  # the reference's, on the engine's side of each jump
    strays: Mapping[str, Stray]  # by name, in the order in which they are computed
    crossed: FileNode | None = None  # the first jump at which that is not the reference's own side
    needed_trials: bool = False  # Some stretch magnifies rounding, or rounds to 8 bits.
    blind: Sequence[str] = ()  # the values that rounding alone decides


def borders(file: ModelFile) -> list[str]:
    """Of a jump that an engine fuses with its neighbours, only the side that stays in memory is one."""
    graph, names = file.graph, []
    if graph is None:
        return []
    for node in file.jumps:
        if node.quantizes_operand or node.may_quantize_operand or (node.gives_levels and not node.can_be_tapped):
            names.append(node.inputs[0])
        elif node.gives_levels:
            names.append(node.outputs[0])
        else:
            names += [*node.inputs, *node.outputs]
    tappable = {name for node in graph.nodes if node.can_be_tapped for name in node.outputs} & graph.varying
    return [name for name in dict.fromkeys(names) if name in tappable]


def follow(
    references: NodeReferences,
    inputs: Sequence[Value],
    seen: Mapping[str, Value],
    check: Callable[[], None],
    taken: Collection[FileNode] = (),
) -> Followed:
    """Raises NotComputable.

    Args:
        seen: The engine's values at the borders, and its outputs.
        taken: Nodes whose results are in `seen`, and need not be judged.
    """
    follower = _Follower(references, inputs, seen, check, set(taken))
    ours, crossed = follower.exact()
    outputs = {name: ours.get(name, seen[name]) for name in references.graph.outputs}
    gaps = {name: follower.gap(name, seen[name], value) for name, value in ours.items()}
    allowed = {name: follower.usual(name) for name in ours}
    doubtful = {name for name in ours if _excess(gaps[name], allowed[name]) > 1}
    if not doubtful:
        return Followed(outputs, {}, crossed)

    for trial in range(_TRIALS):
        for name, value in follower.shaken(doubtful, torch.Generator().manual_seed(trial)):
            moved = follower.gap(name, value, ours[name])
            allowed[name] = _Gap(
                max(allowed[name].rms, _MARGIN * moved.rms), max(allowed[name].worst, _MARGIN * moved.worst)
            )
    strays = {name: Stray(gaps[name].rms, _excess(gaps[name], allowed[name])) for name in ours}
    strays = {name: stray for name, stray in strays.items() if stray.excess > 1}
    blind = [name for name in ours if allowed[name].rms > _BLIND]
    return Followed(outputs, strays, crossed, needed_trials=bool(doubtful - strays.keys()), blind=blind)


@dataclass(frozen=True)
class _Gap:
    """Between two tensors, with each element's as a share of its own size plus the tensor's usual one."""

    rms: float = 0.0
    worst: float = 0.0


class _Follower:
    def __init__(
        self,
        references: NodeReferences,
        inputs: Sequence[Value],
        seen: Mapping[str, Value],
        check: Callable[[], None],
        taken: Collection[FileNode],
    ) -> None:
        self.references, self.graph = references, references.graph
        self.inputs, self.seen, self.check, self.taken = inputs, seen, check, taken
        self.jumps = set(references.file.jumps)
        self.levels = {node.outputs[0] for node in self.jumps if node.gives_levels}

    def exact(self) -> tuple[dict[str, Value], FileNode | None]:
        """What each value that was seen should be, given those before it. Also the first jump that was crossed."""
        ours: dict[str, Value] = {}
        crossed = None
        values = Values(self.graph, self.inputs)
        for node in self.graph.nodes:
            given = values.inputs_of(node)
            results = self._compute(node, given)
            if node in self.jumps and not crossed and self._has_crossed(node, given, results, ours):
                crossed = node
            if node not in self.taken and not self._is_in_another_order(node, results):
                ours.update(pair for pair in zip(node.outputs, results, strict=True) if pair[0] in self.seen)
            values.advance(node, [self.seen.get(*pair) for pair in zip(node.outputs, results, strict=True)])
        return ours, crossed

    def shaken(self, names: Collection[str], random: torch.Generator) -> Iterator[tuple[str, Value]]:
        """These values on an engine whose only error is rounding."""
        values = Values(self.graph, self.inputs, self.seen)
        values.held.update(self.seen)
        for node in self.graph.leading_to(names, known=self.seen):
            given = values.inputs_of(node)
            if node.may_quantize_operand:
                given[node.inputs[0]] = in_8_bits(given[node.inputs[0]], random)
            elif node.quantizes or node.hides_jumps:  # A value at a tie may go to either level.
                given = {name: self._moved(name, value, random) for name, value in given.items()}
            pairs = list(zip(node.outputs, self._compute(node, given), strict=True))
            moved = {name: self._moved(name, value, random) for name, value in pairs}
            yield from ((name, value) for name, value in moved.items() if name in names)
            values.advance(node, [self.seen.get(*pair) for pair in moved.items()])

    def gap(self, name: str, value: Value, exact: Value) -> _Gap:
        got, want = as_real(to_tensor(value)), as_real(to_tensor(exact))
        if got.shape != want.shape:
            return _Gap(math.inf, math.inf)
        if not want.numel() or (name in self.levels and is_within_a_level(got, want, mostly_equal=True)):
            return _Gap()
        got, want = got.double(), want.double()
        scale = rms(want[(want > _MASK) & want.isfinite()])
        if name in self.levels:  # Their zero is anywhere.
            shares = (got - want).abs_() / max(1.0, (want.max() - want.min()).item())
        else:
            shares = (got - want).abs_() / (want.abs() + (scale if scale > 0 else 1.0))
        shares = shares.masked_fill_((got == want) | (got.isnan() & want.isnan()), 0.0).nan_to_num_(math.inf, math.inf)
        return _Gap(shares.square().mean().sqrt().item(), shares.max().item())

    def usual(self, name: str) -> _Gap:
        if not is_float(self.seen[name]):
            return _Gap()
        dtype = self._dtype(parse_dtype(self.seen[name].dtype.name))
        share = roundoff(dtype) * (_NARROW_ROUNDINGS if is_narrow(dtype) else _ROUNDINGS)
        return _Gap(share, _WORST_OVER_RMS * share)

    def _compute(self, node: FileNode, given: Mapping[str, Value]) -> list[Value]:
        self.check()
        if node in self.taken:
            return [self.seen[name] for name in node.outputs]
        return self.references.compute(node, given)

    def _dtype(self, dtype: torch.dtype) -> torch.dtype:
        return max(dtype, self.references.narrow or dtype, key=roundoff)

    def _moved(self, name: str, value: Value, random: torch.Generator) -> Value:
        """Whole numbers are counts or masks, and stay."""
        if name not in self.graph.varying or not is_float(value) or _is_whole(value):
            return value
        dtype = self._dtype(torch.float32)
        most = roundoff(dtype) * (_NARROW_SHAKE if is_narrow(dtype) else _SHAKE)
        # Drawing a number for each element of a large tensor would take longer than computing it.
        noise = torch.rand(min(value.size, LENGTH), generator=random).double().mul_(2 * most).add_(1 - most)
        factors = np.resize(noise.numpy(), value.shape)
        return np.asarray(np.multiply(factors, value.astype(np.float64, copy=False), out=factors))

    def _is_in_another_order(self, node: FileNode, results: Sequence[Value]) -> bool:
        if not node.jumps or any(name not in self.seen for name in node.outputs):
            return False
        theirs = [self.seen[name] for name in node.outputs]
        ordered = self.graph.in_one_order(node, theirs)
        return ordered is not theirs and all(map(np.array_equal, ordered, self.graph.in_one_order(node, results)))

    def _has_crossed(
        self, node: FileNode, given: Mapping[str, Value], results: Sequence[Value], ours: Mapping[str, Value]
    ) -> bool:
        """`given` are the engine's operands where those were seen, and `ours` the reference's own."""
        own = {name: ours.get(name, value) for name, value in given.items()}
        operands = [(to_tensor(given[name]), to_tensor(own[name])) for name in given if name in ours]
        exact = self._compute(node, own) if operands else results
        if not node.can_be_tapped:
            return not np.array_equal(results[0], exact[0])
        theirs = [self.seen.get(*pair) for pair in zip(node.outputs, results, strict=True)]
        for got, want in zip(map(to_tensor, theirs), map(to_tensor, exact), strict=True):
            dtype = self._dtype(torch.float32) if got.is_floating_point() else got.dtype
            if has_jumped((got, want), operands, dtype):
                return True
        return False


def _is_whole(value: Value) -> bool:
    """Its first elements nearly always tell."""
    return all(np.array_equal(part, np.round(part)) for part in (value.flat[:LENGTH], value))


def _excess(gap: _Gap, allowed: _Gap) -> float:
    pairs = zip(dataclasses.astuple(gap), dataclasses.astuple(allowed), strict=True)
    return max((error / most if most else math.inf for error, most in pairs if error > most), default=0.0)
