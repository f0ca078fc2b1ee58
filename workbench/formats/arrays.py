"""A file's values are NumPy arrays, since formats have types that torch lacks. These convert them."""

from __future__ import annotations

import numpy as np
import torch

from workbench.formats.graph import Value
from workbench.results.errors import UnavailableError

FLOATS = ("float16", "bfloat16", "float32", "float64")


def is_float(value: Value) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.name in FLOATS


def count_elements(value: Value) -> int:
    return sum(map(count_elements, value)) if isinstance(value, list) else int(np.size(value))


def with_floats_as(value: Value, dtype: str) -> Value:
    if isinstance(value, list):
        return [with_floats_as(item, dtype) for item in value]
    if not is_float(value):
        return value
    with np.errstate(over="ignore"):  # A value that becomes infinite is a result, and no cause for a warning.
        return value.astype(dtype, copy=False)


def to_array(tensor: torch.Tensor) -> np.ndarray:
    if tensor.dtype == torch.bfloat16:
        import ml_dtypes

        return tensor.view(torch.uint16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()


def to_tensor(array: np.ndarray) -> torch.Tensor:
    if isinstance(array, np.ndarray) and array.dtype.name == "bfloat16":
        return torch.tensor(array.astype(np.float32)).bfloat16()
    try:
        return torch.from_numpy(np.array(array, order="C"))
    except (TypeError, ValueError):
        raise UnavailableError("the file has a value that no torch tensor can hold") from None
