"""For each format that has nodes: a small file, and a plugin that plants a fault in one of its nodes."""

import os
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


def save_tflite(path, tensors, operators, constants):
    """`tensors` are shapes, or arguments of TensorT, by name. The first is the input, and the last is the output.

    An operator is its name, the names of its inputs, that of its output and, if it has any, its options.
    """
    from ai_edge_litert import schema_py_generated as schema
    from ai_edge_litert.tools.flatbuffer_utils import convert_object_to_bytearray

    made = {n: schema.TensorT(name=n, **(t if isinstance(t, dict) else {"shape": t})) for n, t in tensors.items()}
    buffers = [schema.BufferT()]
    for name, x in constants.items():
        made.setdefault(name, schema.TensorT(x.shape, getattr(schema.TensorType, x.dtype.name.upper()), name=name))
        made[name].buffer = len(buffers)
        buffers.append(schema.BufferT(x.reshape(-1).view(np.uint8)))
    index, codes, nodes = list(made).index, [], []
    for op, inputs, output, *options in operators:
        nodes.append(schema.OperatorT(len(codes), [index(name) for name in inputs.split()], [index(output)]))
        codes.append(schema.OperatorCodeT(builtinCode=getattr(schema.BuiltinOperator, op)))
        for each in options:
            nodes[-1].builtinOptions = each
            nodes[-1].builtinOptionsType = getattr(schema.BuiltinOptions, type(each).__name__.removesuffix("T"))
    graph = schema.SubGraphT(list(made.values()), [0], [len(tensors) - 1], nodes)
    path.write_bytes(convert_object_to_bytearray(schema.ModelT(3, codes, [graph], buffers=buffers)))
    return path


WEIGHT = np.random.default_rng(0).normal(size=(8, 8)).astype(np.float32)


def write_tflite(folder):
    from ai_edge_litert import schema_py_generated as schema

    operators = [
        ("FULLY_CONNECTED", "x weight", "h", schema.FullyConnectedOptionsT()),
        ("TANH", "h", "a"),
        ("ADD", "a x", "y", schema.AddOptionsT()),
    ]
    return save_tflite(folder / "m.tflite", dict.fromkeys("xhay", (1, 8)), operators, {"weight": WEIGHT})


TFLITE_PLUGIN = """
from ai_edge_litert import interpreter, schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils

real = interpreter.Interpreter.__init__

def start(self, model_content, **options):
    model = flatbuffer_utils.convert_bytearray_to_object(model_content)
    for code in model.operatorCodes:
        if code.builtinCode == schema.BuiltinOperator.TANH and options["experimental_op_resolver_type"].name == "AUTO":
            code.builtinCode = code.deprecatedBuiltinCode = schema.BuiltinOperator.LOGISTIC
    real(self, model_content=bytes(flatbuffer_utils.convert_object_to_bytearray(model)), **options)

interpreter.Interpreter.__init__ = start
"""


def write_ir(folder):
    """With its weight in fp16, as OpenVINO saves by default."""
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    import openvino
    from openvino import opset13 as ops

    x = ops.parameter([1, 8], np.float32, name="x")
    y = ops.add(ops.tanh(ops.matmul(x, WEIGHT, False, True)), x)
    openvino.save_model(openvino.Model([y], [x]), folder / "m.xml")
    return folder / "m.xml"


IR_PLUGIN = """
import os
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
import openvino
from openvino import opset13, utils

real = openvino.compile_model

def compile_model(model, *args):
    model = model.clone()
    for node in model.get_ordered_ops():
        if node.get_type_name() == "Tanh":
            utils.replace_node(node, opset13.softsign(node.input_value(0)))
    return real(model, *args)

openvino.compile_model = compile_model
"""


def write_ncnn(folder):
    """With its weight in fp16, as pnnx saves by default."""
    (folder / "m.param").write_text("""7767517
5 6
Input in0 0 1 in0
Split split 1 2 in0 x0 x1
InnerProduct project 1 1 x0 h 0=8 2=64
TanH act 1 1 h a
BinaryOp residual 2 1 a x1 out0 0=0
""")
    (folder / "m.bin").write_bytes(bytes.fromhex("476b3001") + WEIGHT.astype(np.float16).tobytes())
    return folder / "m.param"


NCNN_PLUGIN = """
import pathlib, ncnn

class Net(ncnn.Net):
    def load_param(self, path):
        text = pathlib.Path(path).read_text()
        return self.load_param_mem(text.replace("TanH ", "Sigmoid ") if self.opt.use_packing_layout else text)

ncnn.Net = Net
"""


def write_pte(folder):
    import torch
    from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Flatten(0), torch.nn.Linear(16, 4))
    lowered = to_edge_transform_and_lower(torch.export.export(model, (torch.randn(2, 8),)))
    program = lowered.to_executorch(ExecutorchBackendConfig(external_constants=True))
    program.write_tensor_data_to_file(folder)
    (folder / "m.pte").write_bytes(program.buffer)
    return folder / "m.pte"


PLANTED = {
    "tflite": Planted("litert", write_tflite, TFLITE_PLUGIN, "TANH", frozenset({"ai_edge_litert"})),
    "openvino": Planted("openvino", write_ir, IR_PLUGIN, "Tanh", frozenset({"openvino"})),
    "ncnn": Planted("ncnn", write_ncnn, NCNN_PLUGIN, "TanH", frozenset({"ncnn"})),
    "onnx": Planted(
        "onnxruntime", write_onnx, onnx_plugin("Tanh", "Softsign"), "Tanh", frozenset({"onnx", "onnxruntime"})
    ),
}
