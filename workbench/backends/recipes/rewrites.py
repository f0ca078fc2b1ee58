"""Workarounds for an engine that cannot leave an operator to another: change the model before it is converted."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.fx.passes.split_utils import split_by_tags

from workbench.backends.protocol import Backend, EngineInfo, Program, Tensors, info_of
from workbench.backends.pytorch.exported import Decomposition, export, short_names, still_whole
from workbench.backends.recipes.keeping_off import KeepsOff
from workbench.backends.recipes.printer import OperatorName, print_recipe

# Each of these mixes an image's rows, and then its columns, with fixed weights. torch decomposes few of them.
_SEPARABLE = (
    "avg_pool2d",
    "adaptive_avg_pool2d",
    "upsample_nearest2d",
    "_upsample_nearest_exact2d",
    "upsample_bilinear2d",
    "_upsample_bilinear2d_aa",
    "upsample_bicubic2d",
    "_upsample_bicubic2d_aa",
    "pad",
    "reflection_pad2d",
    "replication_pad2d",
)


def rewrite_workarounds(backend: Backend, ops: Sequence[str]) -> list[tuple[str, str]]:
    """Titles and recipes that keep these operators from the engine, and leave it the whole model."""
    if not ops:
        return []
    title = f"Decompose {', '.join(short_names(ops))} into simpler operators"
    recipe = print_recipe(_Rewrites(backend).decomposed, decompose=Decomposition(ops))
    found: list[tuple[str, str]] = [(title, KeepsOff(recipe, ops, still_whole))]
    if separable := [op for op, name in zip(ops, short_names(ops), strict=True) if name in _SEPARABLE]:
        title = f"Write {', '.join(short_names(separable))} as two matrix products"
        found.append((title, print_recipe(_Rewrites(backend).as_products, ops=list(map(OperatorName, separable)))))
    return found


def split_workarounds(backend: Backend, ops: Sequence[str]) -> list[tuple[str, str]]:
    """The last resort, since an app must then compute these operators itself."""
    title = f"Cut the model at {', '.join(short_names(ops))}, and run that outside the engine"
    return [(title, print_recipe(_Rewrites(backend).in_parts, ops=list(map(OperatorName, ops))))] if ops else []


@dataclass(frozen=True)
class _Rewrites:
    """These methods run only as printed recipes, in which `ops` are the operators themselves."""

    backend: Backend

    @property
    def engine_info(self) -> EngineInfo:
        return info_of(self.backend)

    def decomposed(self, model: nn.Module, inputs: Tensors, *, decompose: Decomposition) -> Program:
        program = export(model, inputs, decompose=decompose)
        model = program.module(check_guards=False)
        return self.backend.load(model, inputs)

    def as_products(self, model: nn.Module, inputs: Tensors, *, ops: Sequence[object]) -> Program:
        model = torch.export.export(model, inputs).module(check_guards=False)
        for node in [node for node in model.graph.nodes if node.target in ops]:
            x = node.args[0]
            *_, height, width = x.meta["val"].shape
            # torch's own operator gives the weights, from images that hold one row or one column of ones.
            rows = node.target(
                torch.eye(height)[:, None, :, None].repeat(1, 1, 1, width), *node.args[1:], **node.kwargs
            )
            columns = node.target(
                torch.eye(width)[:, None, None].repeat(1, 1, height, 1), *node.args[1:], **node.kwargs
            )
            rows = rows[:, 0, :, rows.shape[3] // 2]
            columns = columns[:, 0, columns.shape[2] // 2]
            rows = rows / rows[:, rows.shape[1] // 2].sum()
            with model.graph.inserting_before(node):
                for name, weight in ((f"{node.name}_columns", columns), (f"{node.name}_rows", rows)):
                    model.register_buffer(name, weight.T.contiguous().to(node.meta["val"].dtype))
                    x = model.graph.call_function(torch.ops.aten.linear.default, (x, model.graph.get_attr(name)))
                    x = model.graph.call_function(torch.ops.aten.transpose.int, (x, -1, -2))
            node.replace_all_uses_with(x)
            model.graph.erase_node(node)
        model.recompile()
        return self.backend.load(model, inputs)

    def in_parts(self, model: nn.Module, inputs: Tensors, *, ops: Sequence[object]) -> Program:
        def on_the_engine(part: nn.Module) -> Callable[..., object]:
            loaded: list[Program] = []

            def call(*values: torch.Tensor) -> object:
                loaded[:] = loaded or [self.backend.load(part, values)]
                results = loaded[0](*values)
                return results if len(results) > 1 else results[0]

            return call

        whole = torch.export.export(model, inputs).module(check_guards=False)
        tags: list[str] = []
        for node in [node for node in whole.graph.nodes if node.op.startswith("call_")]:
            call = node.args[0] if node.target is operator.getitem else node
            place = "outside" if call.target in ops else "engine"
            if not tags or not tags[-1].startswith(place):
                tags.append(f"{place}_{len(tags)}")
            node.tag = tags[-1]
        parts: Any = split_by_tags(whole, tags)
        for tag in [tag for tag in tags if tag.startswith("engine")]:
            part = getattr(parts, tag)
            delattr(parts, tag)
            setattr(parts, tag, on_the_engine(part))
        # The first call converts each part.
        parts(*[x.clone() for x in inputs])
        return parts
