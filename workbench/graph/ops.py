"""What kind of arithmetic each operator does, which decides how much error it is allowed.

An operator that nothing here matches gets one rounding. That errs on the strict side, which costs only time: an output
above the floor is then checked operator by operator.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable

import torch

from workbench.graph.ir import Graph, Node, Site, named_arguments, resolve_op

_PRODUCT = re.compile(r"linear|_?(add|badd|addb)?b?m[mv]|_grouped_mm|matmul|v?dot|inner|tensordot|einsum|bilinear")
_RESAMPLING = re.compile(r"_?upsample_(bi|tri)?(linear|cubic).*|grid_sampler.*")
_OTHER_SUMS = re.compile(
    r".*(conv|attention|norm|softmax|sum|avg_pool|lstm|gru|rnn|fft|stft|dist|loss|transformer|embedding_bag).*"
    r"|(nan)?mean|var(_mean)?|std(_mean)?|(cum)?prod|linalg_.*|inverse|det|cholesky.*|cosine_similarity|trace"
    r"|index_add|index_reduce|index_put|scatter_add|scatter_reduce|col2im|cross_entropy.*"
)
_PLAIN_SUMS = re.compile(r"(cum|nan)?sum|mean|index_(add|put|reduce)|scatter_(add|reduce)|.*avg_pool.*|_?embedding_bag")
_JUMPS = re.compile(
    r"eq|ne|[gl][te]|sign|sgn|signbit|heaviside|threshold|hardshrink|round|floor|ceil|trunc|frac|fmod|remainder"
    r"|floor_divide|bucketize|searchsorted|histc|(fake_)?quantize.*|nonzero|_?unique.*"
)
_CHOICES = re.compile(
    r"arg(max|min|sort)|topk|sort|max|min|kthvalue|(nan)?median|mode|cumm(ax|in)|.*max_pool.*_with_indices"
    r"|(adaptive|fractional)_max_pool.d"
)
_DECOMPOSITIONS = re.compile(r"_?linalg_(eigh?|eigvals|svd|qr|lu|lu_factor(_ex)?)|svd|qr|geqrf|_lu_with_info")
_WRITES = re.compile(r"scatter|index_put|index_copy|put|max_unpool.d")
_GATED = re.compile(r"gelu|silu|mish|hardswish")
_SATURATING = re.compile(r"(hard|log_)?sigmoid|tanh|erf|softplus|[sc]?elu|glu")
_CANCELLING = re.compile(r"a?(sin|tan)h?|erf|[sc]?elu|sigmoid")
_PICKS = re.compile(r"embedding|index|index_select|gather")
_MOVES = re.compile(
    r"cat|stack|clone|contiguous|reshape|flatten|repeat(_interleave)?|.*pad.*|.*nearest.*|.*max_pool.*|relu|dropout|where"
    r"|masked_fill|roll|flip|tri[lu]|clamp.*|hardtanh|neg|abs|to|_to_copy|type_as|copy|pixel_(un)?shuffle|a?m(ax|in)"
)
_BASIC = re.compile(r"add|sub|rsub|mul|neg|abs|to|_to_copy|type_as|copy|square")


def _matches(pattern: re.Pattern[str], site: Site) -> bool:
    return _name_matches(pattern, site.short_op)


@functools.cache
def _name_matches(pattern: re.Pattern[str], name: str) -> bool:
    return bool(pattern.fullmatch(name.rstrip("_")))


def is_product(site: Site) -> bool:
    return _matches(_PRODUCT, site) or "conv" in site.short_op


def holds_products(site: Site) -> bool:
    """It is a product, or is built of them, so that TF32 can apply to it."""
    return is_product(site) or "attention" in site.op or site.short_op in ("lstm", "gru")


def accumulates(site: Site) -> bool:
    return _matches(_PRODUCT, site) or _matches(_RESAMPLING, site) or _matches(_OTHER_SUMS, site)


def only_sums(site: Site) -> bool:
    """Each element of its output is a sum of its own, unlike a norm's, which all share one."""
    return is_product(site) or _matches(_PLAIN_SUMS, site)


def only_picks(site: Site) -> bool:
    """It reads some elements of a tensor, by their indices."""
    return _matches(_PICKS, site)


def only_moves(site: Site) -> bool:
    """Each value that it gives is one that it was given, but for its sign, so within one dtype it never rounds."""
    return only_picks(site) or _matches(_MOVES, site)


def approximates(site: Site) -> bool:
    """Engines choose their own formula for it, as for exp or gelu; IEEE 754 does not fix its last bits."""
    return not _matches(_BASIC, site) and not is_product(site)


def is_gated(site: Site) -> bool:
    """Its input times a gate from 0 to 1, as in x · (1 + erf) / 2."""
    return _matches(_GATED, site)


def saturates(site: Site) -> bool:
    """An activation with a flat tail, where the usual formulas cancel and are right only in absolute terms."""
    return is_gated(site) or _matches(_SATURATING, site)


def may_cancel_near_zero(site: Site) -> bool:
    """It comes near zero, where shading languages promise only an absolute accuracy. log1p and expm1 owe more."""
    return _matches(_CANCELLING, site)


def has_default_epsilon(node: Node) -> bool:
    """Torch then takes that of the input's dtype."""
    return node.site.short_op == "rms_norm" and named_arguments(node).get("eps") is None


def is_activation(site: Site) -> bool:
    """It is defined for every input, and does all of its bending near zero."""
    return saturates(site) or "relu" in site.short_op


def is_quantization(site: Site) -> bool:
    return site.op.startswith(("torchao.", "quantized_decomposed."))


def returns_index(node: Node, graph: Graph) -> bool:
    """It gives the index of a best element, which a near tie can change."""
    return _matches(_CHOICES, node.site) and graph.layouts[node.outputs[-1]].dtype == torch.int64


def factorizes(site: Site) -> bool:
    """It gives factors of a matrix, whose signs or order are free."""
    return _matches(_DECOMPOSITIONS, site)


def may_write_twice(node: Node) -> bool:
    """It writes values at indices. If an index repeats, any one of its values may stay."""
    given = named_arguments(node) if _matches(_WRITES, node.site) else {"value": None}
    return not ("value" in given or given.get("accumulate") or given.get("reduce"))


def saved_statistics(node: Node) -> tuple[str, ...]:
    """What a norm returns for the backward pass. The CPU rounds these, and CUDA keeps them in fp32."""
    return node.outputs[1:] if "norm" in node.site.short_op else ()


def takes_mean(node: Node) -> bool:
    """It takes a mean, where other plain sums only add."""
    name = node.site.short_op
    given = named_arguments(node)
    return "mean" in name or "avg" in name or given.get("reduce") == "mean" or "embedding_bag" in name


def is_function_of_one_value(graph: Graph) -> bool:
    """The graph is one operator such as exp or gelu, which maps each element of its one input by itself."""
    node = graph.nodes[-1]
    shapes = {graph.layouts[name].shape for name in (*graph.inputs, *graph.outputs)}
    if len(graph.nodes) > 1 or len(graph.inputs) != 1 or graph.constants or len(shapes) > 1:
        return False
    pointwise = is_activation(node.site) or torch.Tag.pointwise in resolve_op(node.site.op).tags
    return pointwise and approximates(node.site) and graph.layouts[graph.inputs[0]].dtype.is_floating_point


def jumps(node: Node, graph: Graph) -> bool:
    """The smallest change of a float input can make its output jump."""
    if not any(graph.layouts[name].dtype.is_floating_point for name in node.inputs):
        return False
    truncates = _matches(_BASIC, node.site) and not graph.layouts[node.outputs[0]].dtype.is_floating_point
    return _matches(_JUMPS, node.site) or truncates or bool(node.kwargs.get("rounding_mode"))


def is_discontinuous(graph: Graph) -> bool:
    varying = graph.varying()
    return any(jumps(n, graph) or returns_index(n, graph) for n in graph.nodes if n.outputs[0] in varying)


def summed_terms(node: Node, graph: Graph, value: Callable[[str], torch.Tensor]) -> int:
    """About how many roundings add up in one element of the output."""
    if not accumulates(node.site) or not node.inputs:
        return 1
    op, named = node.site.short_op.rstrip("_"), named_arguments(node)
    shapes = [graph.layouts[name].shape or (1,) for name in node.inputs]
    first = shapes[0]
    result = graph.layouts[node.outputs[0]]
    if _matches(_RESAMPLING, node.site):
        return max(first[2:]) ** 2  # the source coordinate is rounded, so its error grows with the size itself
    if "conv" in op and len(shapes) > 1:
        return math.prod(shapes[1][2:]) * first[1 - len(shapes[1])]
    if op in ("linear", "matmul", "mm", "bmm", "_grouped_mm"):
        return first[-1]
    if "normalized_shape" in named:
        return math.prod(named["normalized_shape"])
    if "group_norm" in op:
        return math.prod(first[1:]) // named.get("num_groups", named.get("group", 1))
    if "batch_norm" in op or "instance_norm" in op:
        return math.prod(first) // first[1] if named.get("training") or named.get("use_input_stats") else 1
    if op == "index_put" and not named.get("accumulate"):
        return 1
    if op.startswith(("index_", "scatter_")):
        indices = [value(n) for n in node.inputs if not graph.layouts[n].dtype.is_floating_point and value(n).numel()]
        return max((int(index.unique(return_counts=True)[1].max()) for index in indices), default=1)
    if "weight_norm" in op or op == "renorm":  # their `dim` is the one that is kept
        return math.prod(first) // max(1, first[named.get("dim", 0)])
    if isinstance(named.get("dim"), int):
        return first[named["dim"]]
    shrinkage = math.prod(first) // max(1, result.numel)
    return shrinkage if shrinkage > 1 and len(shapes) == 1 else max(shrinkage, *map(max, shapes))
