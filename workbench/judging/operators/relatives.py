"""Diagnoses a wrong operator by its near relatives: calls that differ from it in one argument, or in its formula."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from workbench.graph.arithmetic.evaluate import Arithmetic
from workbench.graph.ir import Graph, Node, Ref, Site, Tensors, named_arguments, resolve_op
from workbench.graph.tracing.tap import Observation
from workbench.numerics.formats import Narrow, dtype_name
from workbench.numerics.rounding import nearest, sample

# The values that an argument can take, where its schema says only "str", "int" or "Scalar".
_CHOICES: dict[str, tuple[object, ...]] = {
    "approximate": ("none", "tanh"),
    "rounding_mode": ("floor", "trunc"),
    "mode": ("constant", "reflect", "replicate", "circular"),
    "reduce": ("sum", "mean", "amax", "amin"),
    "interpolation_mode": (0, 1, 2),
    "padding_mode": (0, 1, 2),
    "correction": (0, 1),
    "eps": (0.0,),
    "diagonal": (-1, 1),
}
# Changing these makes an operator random, or makes torch's own kernel read memory that is not there.
_LEFT_ALONE = ("running_mean", "running_var", "training", "train", "use_input_stats", "transposed", "dtype", "device")
# torch's public operators refuse a bad argument with an error. Most inner ones trust their caller, and can abort.
# So do the recurrent ones, whose flags say how many weights follow.
_CHECKS_ITS_ARGUMENTS = re.compile(
    r"aten\.(_(log_)?softmax|_upsample_.*|native_(layer|group)_norm"
    r"|(?!_|native_|cudnn_|mkldnn_|slow_|lstm|gru|rnn_)\w*)(?<!backward)\.\w+"
)
# Operators that take the same arguments, and that engines are known to mix up.
_FAMILIES = (
    ("floor", "trunc", "ceil", "round"),
    ("remainder", "fmod"),
    ("silu", "hardswish"),
    ("sigmoid", "hardsigmoid"),
    ("upsample_nearest1d", "_upsample_nearest_exact1d"),
    ("upsample_nearest2d", "_upsample_nearest_exact2d"),
    ("upsample_nearest3d", "_upsample_nearest_exact3d"),
    ("upsample_bilinear2d", "_upsample_bilinear2d_aa", "upsample_bicubic2d", "_upsample_bicubic2d_aa"),
    ("reflection_pad1d", "replication_pad1d"),
    ("reflection_pad2d", "replication_pad2d"),
)
# From "Gaussian Error Linear Units" (Hendrycks and Gimpel), which gives x·sigmoid(1.702x) as the quick form.
_QUICK_GELU = 1.702
# The comparison looks at the quarter of the elements in which the two calls differ most.
_MOST_TELLING = 0.75


@dataclass(frozen=True)
class Relative:
    graph: Graph
    clause: str  # completes "It behaves ...", as in "as if `bias` were not given"
    inputs: Tensors = ()  # set where it is these that differ, and not the call


@dataclass(frozen=True)
class Match:
    relative: Relative
    left: float  # the share of the squared error that the relative does not explain
    support: int  # how many different values that rests on


def closest_relative(seen: Observation, exact: torch.Tensor, narrow: Narrow | None) -> Match | None:
    """The relative that is nearest to the engine's first output. Of two that are as near, the simpler comes first."""
    dtype = Arithmetic(seen.graph, narrow).claimed(seen.graph.outputs[0])
    if exact.is_complex() or not exact.numel():
        return None
    matches = []
    for relative in (*relatives(seen.graph), *_narrower_integers(seen)):
        try:
            other = Arithmetic(relative.graph, narrow).run(relative.inputs or seen.inputs)[0]
        except (RuntimeError, IndexError, ValueError, TypeError):  # The operator refuses that argument.
            continue
        if other.shape == exact.shape:
            matches.append(Match(relative, *_compare(seen.outputs[0], exact, other, dtype)))
    return min(matches, key=lambda match: match.left, default=None)


def relatives(graph: Graph) -> Iterator[Relative]:
    node = graph.nodes[-1]
    if not _CHECKS_ITS_ARGUMENTS.fullmatch(node.site.op) or node.is_view:
        return
    for nodes, clause in (*_other_arguments(node, graph), *_other_formulas(node)):
        layouts = {name: graph.layouts[node.outputs[0]] for new in nodes for name in new.outputs}
        changed = dataclasses.replace(graph, nodes=(*graph.nodes[:-1], *nodes), layouts={**layouts, **graph.layouts})
        yield Relative(changed, clause)


def _narrower_integers(seen: Observation) -> Iterator[Relative]:
    """Many engines have no 64-bit integers, and some compute all of them in floats."""
    if not _CHECKS_ITS_ARGUMENTS.fullmatch(seen.node.site.op):
        return
    for held, clause in ((torch.int32, "cut to 32 bits"), (torch.float32, "rounded to float32")):
        inputs = tuple(x.to(held).to(x.dtype) if x.dtype in (torch.int32, torch.int64) else x for x in seen.inputs)
        changed = [x.dtype for x, new in zip(seen.inputs, inputs, strict=True) if new is not x and not x.equal(new)]
        if changed:
            yield Relative(seen.graph, f"as if its {dtype_name(changed[0])} input were {clause}", inputs)


def _compare(got: torch.Tensor, exact: torch.Tensor, other: torch.Tensor, dtype: torch.dtype) -> tuple[float, int]:
    got = sample(got)
    asked = sample(exact)
    other = sample(other)
    finite = asked.isfinite()
    got = got[finite]
    asked = asked[finite]
    other = other[finite]
    if not len(asked):
        return 1.0, 0
    scale = asked.abs() + asked.square().mean().sqrt() + torch.finfo(torch.float32).tiny
    # These are chosen before any rounding, so that an engine's way of rounding cannot favour either side.
    gap = ((other - asked) / scale).abs().nan_to_num(torch.inf)
    telling = gap >= gap.kthvalue(max(1, int(_MOST_TELLING * len(gap)))).values
    got = got[telling]
    asked = asked[telling]
    other = other[telling]
    scale = scale[telling]
    unrounded = asked
    if dtype.is_floating_point:
        got, asked, other = (nearest(values, dtype) for values in (got, asked, other))
    from_other, from_asked = (((got - values) / scale).square().sum().item() for values in (other, asked))
    left = from_other / from_asked if from_asked else 1.0
    return left if left < 1 else 1.0, len(unrounded[got != asked].unique())


def _other_arguments(node: Node, graph: Graph) -> Iterator[tuple[list[Node], str]]:
    given = named_arguments(node)
    if given.get("scale_factors") is not None:
        size = list(graph.layouts[node.outputs[0]].shape[2:])
        yield (
            [_with(node, output_size=size, scale_factors=None)],
            ("as if the output's size were given in place of `scale_factor`"),
        )
    for argument in resolve_op(node.site.op)._schema.arguments:
        name = argument.name
        value = given.get(name, argument.default_value)
        if name in _LEFT_ALONE:
            continue
        can_be_left_out = argument.has_default_value() or isinstance(argument.type, torch.OptionalType)
        tried = [value]
        if can_be_left_out and not _is_default(value, argument.default_value):
            tried.append(argument.default_value)
            yield [_with(node, **{name: argument.default_value})], f"as if `{name}` were not given"
        others = (not value,) if isinstance(value, bool) else _CHOICES.get(name, ())
        if name == "dim" and isinstance(value, int) and node.inputs:
            rank = len(graph.layouts[node.inputs[0]].shape)
            others = tuple(dim for dim in range(rank) if dim != value % rank)
        for other in others:
            if other not in tried:
                yield [_with(node, **{name: other})], f"as if `{name}` were {other!r}"


def _other_formulas(node: Node) -> Iterator[tuple[list[Node], str]]:
    _, name, overload = node.site.op.split(".")
    name = name.removesuffix("_")

    def call(op: str, *args: object, result: str = node.outputs[0]) -> Node:
        return Node(Site(f"aten.{op}", node.site.module), args, {}, (result,))

    for other in (other for family in _FAMILIES if name in family for other in family if other != name):
        if hasattr(getattr(torch.ops.aten, other), overload):
            yield [call(f"{other}.{overload}", *node.args)], f"like `{other.strip('_')}`"
    if name == "floor_divide":
        yield [_with(call("div.Tensor_mode", *node.args), rounding_mode="trunc")], "as if it used trunc for floor"
    if name == "gelu":
        x = node.args[0]
        calls = [
            call("mul.Tensor", x, _QUICK_GELU, result="steeper"),
            call("sigmoid.default", Ref("steeper"), result="gate"),
        ]
        yield [*calls, call("mul.Tensor", x, Ref("gate"))], f"like the quick approximation, x·sigmoid({_QUICK_GELU}x)"
    if name == "round" and overload == "default":
        x = node.args[0]
        sign = call("sign.default", x, result="sign")
        pushed = call("add.Tensor", x, Ref("sign"), result="pushed")
        calls = [sign, _with(pushed, alpha=0.5), call("trunc.default", Ref("pushed"))]
        yield calls, "as if halves were rounded away from zero"


def _with(node: Node, **changes: object) -> Node:
    """The same call with these arguments changed or added."""
    names = [argument.name for argument in resolve_op(node.site.op)._schema.arguments]
    args = tuple(changes.pop(name, value) for name, value in zip(names, node.args, strict=False))
    return dataclasses.replace(node, args=args, kwargs={**node.kwargs, **changes})


def _is_default(value: object, default: object) -> bool:
    return list(value) == default if isinstance(value, list | tuple) else value == default
