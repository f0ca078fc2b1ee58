"""Judges an operator whose output is quantized, in levels of that output's grid.

An engine may round to either neighbour of the exact value, and a stray element may land one level from the nearest. A
wrong scale or zero point can be just as small, but it moves every element the same way, which rounding does not.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch.nn import functional

from workbench.graph import cut, ops
from workbench.graph.arithmetic.evaluate import Arithmetic
from workbench.graph.arithmetic.reference import measure_floors
from workbench.graph.ir import Graph, Node, named_arguments
from workbench.graph.quantized import qdq
from workbench.graph.quantized.qdq import IntegerGrid
from workbench.graph.tracing.tap import Observation
from workbench.numerics.formats import Narrow

# The furthest that an element may be from the exact value, in levels: half of one to the nearest level, and one more.
MOST_LEVELS = 1.5
# Always rounding down moves the mean by half a level, and a zero point that is off by one moves it by a whole level.
_MOST_DRIFT = 0.75
# A mean counts once it is this many standard errors past that. Rounding scatters by at least this many levels.
_STANDARD_ERRORS = 3
_LEAST_SCATTER = 1 / math.sqrt(12)
# Dividing by a scale that is held in fp32 can put a value this many levels from where float64 has it.
_SLACK = 0.02
# An operator may run in floats between its quantize calls, and is then allowed so many of their noise floors as well.
_FLOAT_FLOORS = 6
# A diagnosis must hold for this share of the elements, and is tested on at most so many rows of a product.
_NEARLY_ALL, _MOST_ROWS = 0.99, 32
_FEWEST_TO_FIT = 8
_INT16 = torch.iinfo(torch.int16)


@dataclass(frozen=True)
class LevelError:
    """How far an integer kernel is off."""

    worst: float  # in levels, from the exact value before it is rounded
    is_wrong: bool = False
    relative: str = ""  # completes "It behaves ...", where a test has shown what it computes instead
    unrounded: bool = False  # It is right, for an engine that does not round this kernel's inputs or output.


def is_kernel(graph: Graph) -> bool:
    """Whether the graph ends by rounding its one output to a fixed grid."""
    last = graph.nodes[-1]
    return qdq.is_reading(last) and graph.outputs == last.outputs and len(graph.nodes) > 1


def spacing_of(seen: Observation) -> float:
    return _grid(seen.graph.nodes[-1], seen).usable_spacing.max().item()


def level_error(seen: Observation, narrow: Narrow | None) -> LevelError:
    """`seen` is of a graph for which `is_kernel` holds, and its output is finite and has the right shape."""
    graph = seen.graph
    got = seen.outputs[0].double()
    grid = _grid(graph.nodes[-1], seen)
    spacing = grid.usable_spacing
    unrounded = cut.up_to(graph, cut.producers(graph)[graph.nodes[-1].inputs[0]].inputs[:1])
    (exact,) = Arithmetic(unrounded).run(seen.inputs)
    want = grid.clamp(exact.double())
    judged = ~exact.isnan()  # No integer stands for NaN, so any will do.
    error = ((got - want) / spacing).where(judged, 0.0)
    worst = error.abs().max().item() if error.numel() else 0.0
    if worst <= 1 + _SLACK:
        return LevelError(worst)

    floor = measure_floors(unrounded, seen.inputs, narrow, lenient=True)[0][0]
    slack = (
        _FLOAT_FLOORS * floor.spread.nan_to_num(0.0) + _bias_rounding(seen) + _input_rounding(seen)
    ) / spacing + _SLACK
    inside = judged & (want > grid.low) & (want < grid.high) & (want != 0)
    drifts = _drifts(error[inside], (want / spacing)[inside], slack.expand_as(error)[inside])
    if (error.abs() <= MOST_LEVELS + slack).all() and not drifts:
        return LevelError(worst)
    if _skips_rounding(seen, unrounded, grid, spacing * (1 + slack)):
        return LevelError(worst, unrounded=True)
    relative = _wrapped_sums(seen, unrounded, want, grid) or _wrong_grid(got, exact.double(), grid, spacing)
    relative = relative or _clipped_pairs(seen, exact.double(), grid)
    return LevelError(worst, is_wrong=True, relative=relative)


def _grid(dequantize: Node, seen: Observation) -> IntegerGrid:
    given = {**seen.graph.constants, **dict(zip(seen.graph.inputs, seen.inputs, strict=True))}
    return IntegerGrid.of(dequantize, seen.graph, lambda name: given[name] if name in given else _value(seen, name))


def _value(seen: Observation, name: str) -> torch.Tensor:
    return Arithmetic(cut.up_to(seen.graph, [name])).run(seen.inputs)[0]


def _operands(seen: Observation) -> list[Node]:
    """The calls that dequantize a product's two operands. Empty for any other operator."""
    if not ops.is_product(seen.node.site):
        return []
    made_by = cut.producers(seen.graph)
    found = []
    for name in seen.node.inputs[:2]:
        source = made_by.get(name)
        while source and source.is_view:
            source = made_by.get(source.inputs[0])
        if source and qdq.dequantizes(source):
            found.append(source)
    return found if len(found) == 2 else []


def _bias_rounding(seen: Observation) -> float:
    """An engine adds a float bias to its integer sums, so it first rounds that to the unit of those sums."""
    operands = _operands(seen) if len(seen.node.inputs) > 2 else []
    return math.prod(_grid(node, seen).spacing.max().item() for node in operands) / 2 if operands else 0.0


def _input_rounding(seen: Observation) -> float:
    """An engine may fuse an activation with the kernel before it, and so apply it to values that were not rounded."""
    source = cut.producers(seen.graph).get(seen.node.inputs[0]) if ops.is_activation(seen.node.site) else None
    return _grid(source, seen).spacing.max().item() if source and qdq.dequantizes(source) else 0.0


def _drifts(error: torch.Tensor, level: torch.Tensor, slack: torch.Tensor) -> bool:
    """Whether the lowest or the highest eighth of the values, or all of them, err in one direction."""
    order = level.argsort()
    eighth = len(level) // 8
    for some in (order, order[:eighth], order[len(order) - eighth :]):
        if count := len(level[some].unique()):  # Copies of one value round alike, so they count as one.
            scatter = max(_LEAST_SCATTER, error[some].std(correction=0).item())
            allowed = _MOST_DRIFT + slack[some].mean() + _STANDARD_ERRORS * scatter / math.sqrt(count)
            if error[some].mean().abs() > allowed:
                return True
    return False


def _skips_rounding(seen: Observation, unrounded: Graph, grid: IntegerGrid, allowed: torch.Tensor) -> bool:
    """An engine that runs a layer in floats may drop its quantize calls. Only values off their grid can show that."""

    def is_off_grid(tensor: torch.Tensor, own: IntegerGrid) -> bool:
        levels = (tensor.double() - own.low) / own.spacing
        return bool(((levels - levels.round()).abs() > 0.25).any())

    got = seen.outputs[0].double()
    graph = seen.graph
    users = qdq.users_of(graph)
    given = dict(zip(graph.inputs, seen.inputs, strict=True))
    inputs_are_off_grid = any(
        is_off_grid(given[node.inputs[0]], _grid(users[node.outputs[0]][0], seen))
        for node in graph.nodes
        if qdq.is_added(node) and node.inputs[0] in given
    )
    finer = cut.with_exact_activations(unrounded) if inputs_are_off_grid else None
    (exact,) = Arithmetic(finer or unrounded).run(seen.inputs)
    answers = [grid.clamp(exact.double())]
    if is_off_grid(got, grid):
        answers.append(exact.double())
    return any(bool(((got - answer).abs() <= allowed).all()) for answer in answers)


def _wrong_grid(got: torch.Tensor, exact: torch.Tensor, grid: IntegerGrid, spacing: torch.Tensor) -> str:
    """Fits an offset, and then a factor. A fit is the diagnosis if it leaves only rounding."""
    inside = (got > grid.low) & (got < grid.high) & (exact > grid.low) & (exact < grid.high) & (exact != 0)
    shows_the_fault = ((got - exact) / spacing)[inside].abs() > 1
    if len(exact[inside].unique()) < _FEWEST_TO_FIT or not shows_the_fault.any():
        return ""

    def leaves_rounding(changed: torch.Tensor) -> bool:
        left = ((got - changed) / spacing).abs()[inside]
        return bool(left.max() <= 1 + _SLACK) and (left <= 0.5 + 10 * _SLACK).double().mean().item() >= _NEARLY_ALL

    offset = round(((got - exact) / grid.spacing)[inside].mean().item())
    if offset and leaves_rounding(exact + offset * grid.spacing):
        return f"as if its output's zero point were off by {offset:+d}"
    factor = ((got * exact)[inside].sum() / exact[inside].square().sum()).item()
    return f"as if a scale were off by a factor of {factor:.3g}" if leaves_rounding(exact * factor) else ""


def _wrapped_sums(seen: Observation, unrounded: Graph, want: torch.Tensor, grid: IntegerGrid) -> str:
    """A quantizer puts the bias of a channel with tiny weights at the end of int32, which leaves its sums no room."""
    node = seen.node
    bias = cut.producers(seen.graph).get(node.inputs[2]) if _operands(seen) and len(node.inputs) > 2 else None
    if bias is None or not qdq.dequantizes(bias) or seen.graph.layouts[bias.inputs[0]].dtype != torch.int32:
        return ""
    sums = _value(seen, node.outputs[0]).double()
    channel_dim = 1 if "conv" in node.site.op else sums.dim() - 1
    span = _grid(bias, seen).spacing.view(-1, *[1] * (sums.dim() - 1 - channel_dim)) * 2**32
    turns = (sums / span).round()
    if not turns.any():
        return ""
    activation = [] if unrounded.outputs == node.outputs else cut.needed_for(unrounded, unrounded.outputs, node.outputs)
    after = cut.subgraph_of(unrounded, activation, unrounded.outputs)
    if after.inputs != node.outputs:
        return ""
    wrapped = grid.clamp(Arithmetic(after).run((sums - turns * span,))[0].double())
    got = seen.outputs[0].double()
    near = MOST_LEVELS * grid.usable_spacing
    is_telling = ((wrapped - want).abs() > near) | ((got - want).abs() > near)
    if not ((got - wrapped).abs() <= near)[is_telling].double().mean().item() >= _NEARLY_ALL:
        return ""
    channels = turns.movedim(channel_dim, 0).reshape(sums.shape[channel_dim], -1).any(1).nonzero().flatten().tolist()
    where = f"channel {channels[0]}" if len(channels) == 1 else f"{len(channels)} channels"
    return f"as if its sums overflowed int32, in {where}, where the int32 bias is near that type's limit"


def _clipped_pairs(seen: Observation, exact: torch.Tensor, grid: IntegerGrid) -> str:
    """Computes the worst rows as x86 does without VNNI: unsigned times signed bytes, each two summed in 16 bits."""
    operands, node = _operands(seen), seen.node
    if not operands or any(seen.graph.layouts[each.inputs[0]].dtype.itemsize != 1 for each in operands):
        return ""
    activations, weights = (_grid(each, seen) for each in operands)
    if activations.spacing.numel() > 1:
        return ""
    left, right = (_value(seen, name).double() for name in node.inputs[:2])
    scales = (
        weights.spacing
        if weights.spacing.numel() == 1
        else _through_views(seen.graph, operands[1], node, weights.spacing)
    )
    results = torch.broadcast_tensors(seen.outputs[0].double(), exact, grid.low, grid.high, grid.spacing)
    channels = right.shape[1] if right.dim() == 4 else None
    if (matrices := as_matrices(node, left, right, scales.expand_as(right), *results)) is None:
        return ""
    left, right, scales, got, exact, low, high, spacing = matrices
    rows = (got - exact.clamp(low, high)).abs().amax(1).topk(min(_MOST_ROWS, len(got))).indices
    unsigned = ((left[rows] - activations.low) / activations.spacing).round()
    signed = (right / scales).round()
    got = got[rows]
    exact = exact[rows]
    grid = IntegerGrid(low[rows], high[rows], spacing[rows])
    near = MOST_LEVELS * spacing[rows]
    # A fused ReLU has already hidden how far below zero an element was, so those are left out.
    is_visible = (exact != 0) & (got.abs() > grid.spacing / 2)
    # A convolution may pair terms across its whole window, or start afresh at each pixel, as oneDNN does.
    for paired in dict.fromkeys([left.shape[1], channels or left.shape[1]]):
        lost = torch.stack([_lost_by_clipping(row * signed, paired) for row in unsigned])
        lost = lost * activations.spacing * scales[:, 0]
        is_telling = is_visible & ((lost != 0) | ((got - grid.clamp(exact)).abs() > near))
        fits = ((got - grid.clamp(exact + lost)).abs() <= near)[is_telling]
        if fits.double().mean().item() >= _NEARLY_ALL:
            return "as if each pair of products were summed in 16 bits and clipped, as on an x86 CPU without VNNI"
    return ""


def _lost_by_clipping(products: torch.Tensor, paired: int) -> torch.Tensor:
    """Each row is cut into runs of `paired` products, and the last of an odd run stands alone."""
    runs = functional.pad(products.unflatten(1, (-1, paired)), (0, paired % 2))
    pairs = runs.flatten(1).unflatten(1, (-1, 2)).sum(2)
    return (pairs.clamp(_INT16.min, _INT16.max) - pairs).sum(1)


def _through_views(graph: Graph, dequantize: Node, product: Node, tensor: torch.Tensor) -> torch.Tensor:
    """A tensor of a weight's shape, transposed or reshaped as the weight is on its way to the product."""
    views = cut.subgraph_of(graph, cut.needed_for(graph, product.inputs[1:2], dequantize.outputs), product.inputs[1:2])
    return tensor if product.inputs[1] in dequantize.outputs else Arithmetic(views).run((tensor,))[0]


def as_matrices(
    node: Node, left: torch.Tensor, right: torch.Tensor, scales: torch.Tensor, *results: torch.Tensor
) -> list[torch.Tensor] | None:
    """The operands and the weight's scales with their terms along each row, and the results with a row for `left`'s."""
    given = named_arguments(node)
    op = node.site.short_op
    if op == "conv2d" and given.get("groups", 1) == 1 and left.dim() == 4 and not isinstance(given.get("padding"), str):
        window = {str(key): (tuple(given[key]) * 2)[:2] for key in ("dilation", "padding", "stride") if key in given}
        patches = functional.unfold(left, right.shape[2:], **window).unflatten(1, (right.shape[1], -1))
        # Integer convolutions keep channels last, so neighbouring terms are neighbouring channels.
        weights = [tensor.movedim(1, -1).flatten(1) for tensor in (right, scales)]
        pixels = [tensor.movedim(1, -1).flatten(0, -2) for tensor in results]
        return [patches.permute(0, 3, 2, 1).flatten(2).flatten(0, 1), *weights, *pixels]
    if op not in ("linear", "matmul", "mm") or right.dim() != 2:
        return None
    rows = [tensor.reshape(-1, tensor.shape[-1]) for tensor in (left, *results)]
    return [rows[0], *(tensor if op == "linear" else tensor.T for tensor in (right, scales)), *rows[1:]]
