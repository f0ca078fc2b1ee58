"""Where ONNX's reference evaluator departs from ONNX's definition without an error, as of onnx 1.24."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onnx import NodeProto

# The evaluator has only the meaning that each has had since this opset.
_CHANGED_IN = {"BatchNormalization": 14, "Resize": 11, "RoiAlign": 16, "Softmax": 13, "LogSoftmax": 13, "Hardmax": 13}
_ALONG_AN_AXIS = ("Softmax", "LogSoftmax", "Hardmax")
_USUAL_ACTIVATIONS = {"LSTM": [b"Sigmoid", b"Tanh", b"Tanh"], "GRU": [b"Sigmoid", b"Tanh"]}


def known_gap(node: NodeProto, opset: int, ranks: Mapping[str, int]) -> str:
    """What the evaluator would get wrong in this node, or nothing. `ranks` are those of the inputs that are known."""
    from onnx import helper

    op, inputs = node.op_type, [*node.input, *[""] * 5]
    if node.domain not in ("", "ai.onnx"):
        return ""
    if op in _CHANGED_IN or op in ("ConvTranspose", "MaxPool", "LSTM", "GRU", "RNN"):
        attributes: dict[str, Any] = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    else:
        attributes = {}

    if op in _ALONG_AN_AXIS and attributes.get("axis") in (-1, ranks.get(inputs[0], 0) - 1):
        return ""  # Along the last axis, both meanings are the same.
    if opset < _CHANGED_IN.get(op, 0):
        return f"{op} before opset {_CHANGED_IN[op]}"
    if op == "ConvTranspose" and attributes.get("group", 1) > 1 and inputs[2]:
        return "the bias of a ConvTranspose with groups"
    if op == "MaxPool" and len(set(attributes.get("pads", ()))) > 1:
        return "uneven pads"
    if op in ("LSTM", "GRU", "RNN"):
        usual = _USUAL_ACTIVATIONS.get(op)
        has_others = usual and attributes.get("activations", usual) not in (usual, usual * 2)
        if inputs[4] or "clip" in attributes or attributes.get("input_forget") or has_others:
            return f"the lengths, the clip or the activations of {op}"
    if op == "Loop" and (not inputs[1] or len(node.output) > len(node.input) - 2):
        return "a Loop with no condition, or with a scan output"
    return ""
