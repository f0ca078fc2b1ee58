"""An ONNX model with its half precision in fp32."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import TYPE_CHECKING

from workbench.formats.onnx.reading import parts_of, with_external_data

if TYPE_CHECKING:
    from onnx import ModelProto

_NAME_A_DTYPE = ("to", "dtype", "output_dtype", "output_datatype")  # attributes
_LEAST_EXTERNAL = 1024  # bytes; shape inference reads shorter tensors, and cannot follow them to another file


def in_float32(model: ModelProto, path: Path) -> ModelProto:
    """The model itself if it has no half precision. Its widened weights go into a file beside `path`."""
    from onnx import AttributeProto, ModelProto, TensorProto, TypeProto, numpy_helper

    half = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
    wide = ModelProto()
    wide.CopyFrom(model)
    tensors, is_changed = [], False
    for part in parts_of(wide):
        if isinstance(part, TensorProto) and part.data_type in half:
            tensors.append(part)
        elif isinstance(part, TypeProto.Tensor) and part.elem_type in half:
            part.elem_type, is_changed = TensorProto.FLOAT, True
        elif isinstance(part, AttributeProto) and part.name in _NAME_A_DTYPE and part.i in half:
            part.i, is_changed = TensorProto.FLOAT, True
    if not tensors:
        return wide if is_changed else model

    # Twice the weights might not fit in one message.
    location = f"{hashlib.sha256(path.name.encode()).hexdigest()[:16]}.float32"
    partial = path.with_name(f"{location}.partial")
    with partial.open("wb") as data:
        for tensor in tensors:
            values = numpy_helper.to_array(with_external_data(tensor, path)).astype("float32")
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
            if values.nbytes >= _LEAST_EXTERNAL:
                for key, value in {"location": location, "offset": data.tell(), "length": values.nbytes}.items():
                    tensor.external_data.add(key=key, value=str(value))
                data.write(tensor.raw_data)
                tensor.ClearField("raw_data")
                tensor.data_location = TensorProto.EXTERNAL
    partial.replace(path.with_name(location))
    return wide
