"""Each conversion to ONNX parses some 500 of onnxscript's functions and their signatures, which is half of its time."""

import functools
from importlib import import_module

import torch

_onnxscript = import_module("torch.onnx._internal._lazy_import").onnxscript_apis
_onnxscript.get_torchlib_ops = functools.cache(_onnxscript.get_torchlib_ops)
_onnxscript.get_torchlib_ops()

_schemas = vars(import_module("torch.onnx._internal.exporter._schemas"))
_schemas["op_signature_from_function"] = functools.cache(_schemas["op_signature_from_function"])

# A process's first conversion takes three times as long as the next. Made here, it serves every fork.
torch.onnx.export(torch.export.export(torch.nn.ReLU(), (torch.zeros(2),)), verbose=False)
