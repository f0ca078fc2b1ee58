"""For each format that has nodes: a small file, and a plugin that plants a fault in one of its nodes."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class Planted:
    backend: str
    write: Callable[[Path], Path]  # It saves a file of three or more nodes into a folder.
    plugin: str  # source that makes the engine compute `op` wrongly
    op: str  # as the file names it. One node has it.
    packages: frozenset[str]  # all that a reproducer may import, besides NumPy and the standard library


def write_onnx(folder):
    import onnx
    from onnx import numpy_helper, parser

    model = parser.parse_model("""<ir_version: 9, opset_import: ["": 18]>
        g (int64[batch, length] ids) => (float[batch, length, 8] y) {
            [embed] x = Gather(table, ids)
            [project] h = MatMul(x, weight)
            [act] a = Tanh(h)
            [residual] y = Add(a, x)
        }""")
    for name, shape in {"table": (5, 8), "weight": (8, 8)}.items():
        values = np.random.default_rng(0).normal(size=shape).astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(values, name))
    onnx.save(model, folder / "m.onnx")
    return folder / "m.onnx"


def onnx_plugin(op, instead):
    return f"""
import onnx, onnxruntime

class Session(onnxruntime.InferenceSession):
    def __init__(self, model, *args, **kwargs):
        model = onnx.load_from_string(model) if isinstance(model, bytes) else onnx.load(model)
        for node in model.graph.node:
            if node.op_type == {op!r}:
                node.op_type = {instead!r}
        super().__init__(model.SerializeToString(), *args, **kwargs)

onnxruntime.InferenceSession = Session
"""


PLANTED = {
    "onnx": Planted(
        "onnxruntime", write_onnx, onnx_plugin("Tanh", "Softsign"), "Tanh", frozenset({"onnx", "onnxruntime"})
    ),
}
