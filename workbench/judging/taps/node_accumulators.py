"""Tests whether a file's product adds up in half precision, where no torch operator stands for the node.

The node runs alone, with weights of -1, 0 and 1, on three inputs. The first two are the controls.

1. Signs, so that no partial sum needs rounding. One lost or misplaced term shows, or bias. The others have no bias.
2. Few values with a full mantissa, so that most sums have one term. Bits that are lost on the way in show.
3. The signs of 1 with full mantissas. Their sums are exact in fp32, so only a narrower accumulator can err.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import torch

from workbench.execution.reference.nodes import Reference
from workbench.execution.reference.plain_paths import file_job
from workbench.formats.arrays import is_float, to_array, to_tensor
from workbench.formats.graph import FileGraph, FileNode, Value
from workbench.judging.replay import Replay
from workbench.numerics.rounding import ulp
from workbench.results.errors import UnavailableError

_TERMS = 160  # to a sum, on average. bfloat16 counts exactly to 256.
# Inputs have this size, so that a fused ReLU6 clips few sums. When terms are counted, it must clip none.
_SIZE, _COUNTING_SIZE = 2.0**-4, 2.0**-16
_STRAY_ULPS, _STRAY_SUMS = 1.5, 0.05  # A wide accumulator is never further off than one rounding and a last bit.
_SEED = 0x5EED_ACC


def has_narrow_accumulator(
    replay: Replay,
    graph: FileGraph,
    node: FileNode,
    given: Mapping[str, Value],
    reference: Reference,
    dtype: torch.dtype,
) -> bool:
    """False also where the experiment cannot be made, or its controls fail."""
    floats = [name for name in node.inputs if is_float(given[name])]
    if len(floats) < 2 or floats[0] not in graph.varying or node.quantizes:
        return False
    first, weight = floats[0], max(floats[1:], key=lambda name: given[name].size)
    biases = [name for name in floats if name not in (first, weight)]
    random = np.random.default_rng(_SEED)
    operands = {name: np.zeros_like(given[name]) if name in floats else given[name] for name in node.inputs}

    def exactly(x: np.ndarray, factors: np.ndarray) -> torch.Tensor:
        operands.update({first: x.astype(given[first].dtype), weight: factors.astype(given[weight].dtype)})
        return to_tensor(reference.compute(node, operands)[0]).double()

    def signs(name: str, share: float) -> np.ndarray:
        return random.choice([-1.0, 0.0, 1.0], given[name].shape, p=[share / 2, 1 - share, share / 2])

    try:
        ones = np.full(given[first].shape, _COUNTING_SIZE), np.ones(given[weight].shape)
        terms = max(1.0, exactly(*ones).max().item() / _COUNTING_SIZE)
        factors = signs(weight, min(1.0, _TERMS / terms))
        counted = signs(first, 1.0) * _SIZE
        full = to_array(torch.tensor(counted * (1 + random.random(counted.shape))).to(dtype).double())
        single = full * (random.random(full.shape) < 1 / min(terms, _TERMS))
        has_one_term = exactly(np.abs(np.sign(single)) * _SIZE, np.abs(factors)) == _SIZE
        errors = []
        with replay.session() as session:
            for x in (counted, single, full):
                for name in biases:
                    operands[name] = (signs(name, float(x is counted)) * _SIZE).astype(given[name].dtype)
                exact = exactly(x, factors)
                inputs = tuple(to_tensor(value) for name, value in operands.items() if name in graph.varying)
                result = session.run(file_job(graph.write_part([node], operands, node.outputs), inputs))
                if result.failure or result.outputs[0].shape != exact.shape:
                    return False
                errors.append((result.outputs[0].double() - exact).abs())
    except UnavailableError:
        return False
    if errors[0].any() or not has_one_term.any() or errors[1][has_one_term].any():
        return False
    strays = (errors[2] > _STRAY_ULPS * ulp(exact, dtype))[exact != 0]
    return strays.double().mean().item() > _STRAY_SUMS
