"""Fits a recipe to one case, so that its reproducer holds what matters and nothing else.

A recipe serves any model. Each rule here knows one printed part by its text, and leaves any other recipe as it is.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

_DYNAMIC_SHAPES = ", dynamic_shapes=getattr(model, 'dynamic_shapes', None)"
_QUANTIZED_KERNELS = re.compile(
    r"( +# These kernels register .*\n)? +import_module\('executorch.kernels.quantized'\)\n"
)
_MOVE_TO_THE_CPU = re.compile(r"^    (model = )?model.to\('cpu'\)\n", re.MULTILINE)
_CALL_ON_THE_CPU = "lambda *inputs: [y.cpu() for y in model(*[x.to('cpu') for x in inputs])]"
_MOVE_OF_AN_INPUT = re.compile(r"\[x\.to\(('[\w:]+')\) for x in ")
_MOVE_WITH_ITS_GAPS = r"[x.new_empty_strided(x.shape, x.stride(), device=\1).copy_(x) for x in "


@dataclass(frozen=True)
class Needs:
    """What a case asks of a recipe."""

    dynamic_shapes: bool
    other_layouts: bool  # Some input is not contiguous.
    quantization: bool
    bfloat16: bool
    gaps: bool = False  # Some input has gaps between its elements, which a plain move to a device would close.


def pruned(recipe: str, needs: Needs) -> str:
    recipe = recipe.replace(_DYNAMIC_SHAPES, ", dynamic_shapes=model.dynamic_shapes" if needs.dynamic_shapes else "")
    if _CALL_ON_THE_CPU in recipe:
        recipe = _MOVE_TO_THE_CPU.sub("", recipe).replace(_CALL_ON_THE_CPU, "model")
    if needs.gaps:
        recipe = _MOVE_OF_AN_INPUT.sub(_MOVE_WITH_ITS_GAPS, recipe)
    if not needs.other_layouts:
        calls = {"    inputs = tuple(map(dense, inputs))\n": "", "[dense(x) for x in inputs]": "inputs"}
        recipe = _without_helper(recipe, "dense", calls)
    if not needs.bfloat16:
        recipe = _without_helper(recipe, "to_openvino", {"[to_openvino(x) ": "[openvino.Tensor(x.numpy().copy()) "})
        recipe = _without_helper(recipe, "to_torch", {"[to_torch(y) ": "[torch.from_numpy(y.data.copy()) "})
    if not needs.quantization:
        recipe = _without_quantized_kernels(recipe)
    return recipe


def _without_helper(recipe: str, name: str, calls: dict[str, str]) -> str:
    """`calls` has a plain form for each known use of it. It stays if it has any other use."""
    if "executorch" not in recipe and "import openvino" not in recipe:  # Another engine's helper may share its name.
        return recipe
    plain = re.sub(rf"^def {name}\(.*\n(?:    .*\n|\n)*", "", recipe, flags=re.MULTILINE)
    for call, plain_call in calls.items():
        plain = plain.replace(call, plain_call)
    return recipe if re.search(rf"\b{name}\b", plain) else plain


def _without_quantized_kernels(recipe: str) -> str:
    plain = _QUANTIZED_KERNELS.sub("", recipe)
    if "import_module(" in plain:
        return plain
    return plain.replace("from importlib import import_module\n", "")
