"""An ONNX file as its own nodes: compute them exactly, and write the file again with some tapped, pinned or cut out."""

from __future__ import annotations

import ast
import contextlib
import graphlib
import hashlib
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from workbench.graph.ir import Site
from workbench.readers.onnx_file import load_external_data, load_onnx
from workbench.results.errors import UnavailableError

if TYPE_CHECKING:
    from onnx import GraphProto, NodeProto, ValueInfoProto
    from onnx.reference import ReferenceEvaluator

Value = Any  # an array, or for a sequence a list of them
# An engine cannot return these nodes' results as tensors.
_GIVE_NO_TENSOR = re.compile("Sequence(Construct|Empty|Erase|Insert|Map)|SplitToSequence|Optional")
_READ_ONLY_THE_SHAPE = ("Shape", "Size")


@dataclass(frozen=True, eq=False)
class OnnxNode:
    proto: NodeProto
    site: Site  # as torch.export names the operator, where the exporter noted that; else such as "onnx.Resize"
    inputs: tuple[str, ...]  # with those that its subgraphs read
    outputs: tuple[str, ...]

    @property
    def can_be_tapped(self) -> bool:
        return self.proto.op_type != "Constant" and not _GIVE_NO_TENSOR.fullmatch(self.proto.op_type)

    def __str__(self) -> str:
        return f"the {self.proto.op_type} node {self.proto.name or self.outputs[0]}"


class NotComputable(UnavailableError):
    """ONNX's reference evaluator lacks this node, or else `is_invalid`: the node makes no sense on these inputs."""

    def __init__(self, node: OnnxNode, error: Exception) -> None:
        super().__init__(f"ONNX's reference evaluator cannot compute {node}")
        self.node, self.is_invalid = node, isinstance(error, ValueError | IndexError)
        self.reason = (str(error).strip().splitlines() or [type(error).__name__])[0][:200]


class OnnxGraph:
    """`path` must have passed `read_onnx`, and lie in a folder of ours."""

    def __init__(self, path: Path) -> None:
        self.path, self.model = path, load_onnx(path)
        graph = self.model.graph
        self.weights = {tensor.name: tensor for tensor in graph.initializer}
        self.inputs = [value.name for value in graph.input if value.name not in self.weights]
        self.outputs = [value.name for value in graph.output]
        self.nodes = _nodes(graph)
        self.varying = set(self.inputs)  # the values that depend on what the inputs hold
        for node in self.nodes:
            if node.proto.op_type not in _READ_ONLY_THE_SHAPE and not self.varying.isdisjoint(node.inputs):
                self.varying.update(node.outputs)
        self._evaluators: dict[OnnxNode, ReferenceEvaluator] = {}

    def weight(self, name: str) -> np.ndarray:
        from onnx import TensorProto, numpy_helper

        tensor = TensorProto()
        tensor.CopyFrom(self.weights[name])
        load_external_data(tensor, self.path)
        return numpy_helper.to_array(tensor)

    def compute(self, node: OnnxNode, given: Mapping[str, Value], *, wide: bool = True) -> list[Value]:
        """In float64 if `wide`, where the evaluator allows that. Raises NotComputable."""
        with np.errstate(all="ignore"):  # An overflow or a NaN is a result here, and no cause for a warning.
            try:
                evaluator = self._evaluators.get(node) or self._evaluators.setdefault(node, self._evaluator(node))
                if wide:
                    with contextlib.suppress(TypeError, RuntimeError):  # A subgraph's own constants stay narrow.
                        return _arrays(evaluator.run(None, {name: widened(given[name]) for name in node.inputs}))
                return _arrays(evaluator.run(None, {name: given[name] for name in node.inputs}))
            except Exception as error:  # The evaluator's errors share no narrower class.
                raise NotComputable(node, error) from None

    def write(self, nodes: Sequence[OnnxNode], fed: Mapping[str, Value], outputs: Sequence[str]) -> Path:
        """A file of these nodes that takes `fed`, in that order. Of a value in `fed`, only dtype and shape are used."""
        return self._write(nodes, [self._declared(name, value) for name, value in fed.items()], {}, outputs)

    def write_part(self, nodes: Sequence[OnnxNode], given: Mapping[str, Value], outputs: Sequence[str]) -> Path:
        """A file of these nodes that takes what varies of `given`, and holds the rest."""
        inputs = [_like(name, value) for name, value in given.items() if name in self.varying]
        return self._write(nodes, inputs, {n: value for n, value in given.items() if n not in self.varying}, outputs)

    def _declared(self, name: str, value: Value) -> ValueInfoProto:
        """The file's own inputs keep their symbolic sizes, on which its optimizations depend."""
        return next((each for each in self.model.graph.input if each.name == name), None) or _like(name, value)

    def _write(
        self, nodes: Sequence[OnnxNode], inputs: list[ValueInfoProto], held: Mapping[str, Value], outputs: Sequence[str]
    ) -> Path:
        from onnx import ValueInfoProto, helper, numpy_helper

        own = self.model.graph
        read = {*outputs, *(name for node in nodes for name in node.inputs)} - held.keys()
        made = {name for node in nodes for name in node.outputs}
        known = {value.name: value for value in (*own.value_info, *own.output) if value.name in made}
        graph = helper.make_graph(
            [node.proto for node in nodes],
            own.name or "part",
            inputs,
            [known.get(name) or ValueInfoProto(name=name) for name in outputs],
            [
                *(tensor for name, tensor in self.weights.items() if name in read),
                *(numpy_helper.from_array(value, name) for name, value in held.items()),
            ],
            value_info=[value for name, value in known.items() if name not in outputs],
            sparse_initializer=[tensor for tensor in own.sparse_initializer if tensor.values.name in read],
        )
        model = helper.make_model(graph, opset_imports=self.model.opset_import, functions=self.model.functions)
        model.ir_version = max(self.model.ir_version, 4)  # Before version 4, every weight had to be an input too.
        content = model.SerializeToString()
        path = self.path.with_name(f"{hashlib.sha256(content).hexdigest()[:16]}.onnx")  # beside the data files
        if not path.exists():
            path.write_bytes(content)
        return path

    def _evaluator(self, node: OnnxNode) -> ReferenceEvaluator:
        from onnx import ValueInfoProto, helper
        from onnx.reference import ReferenceEvaluator

        inputs, outputs = ([ValueInfoProto(name=name) for name in side] for side in (node.inputs, node.outputs))
        calls_functions = bool(node.proto.domain) or any(each.HasField("g") for each in node.proto.attribute)
        model = helper.make_model(
            helper.make_graph([node.proto], "node", inputs, outputs),
            opset_imports=self.model.opset_import,
            functions=self.model.functions if calls_functions else [],
        )
        load_external_data(model, self.path)  # The evaluator would look for it in the current folder.
        return ReferenceEvaluator(model)


class Values:
    """Those of one run, node after node. Each is dropped after its last use, unless it is an output or is `kept`."""

    def __init__(self, graph: OnnxGraph, inputs: Sequence[Value], kept: Collection[str] = ()) -> None:
        self.graph, self.held = graph, dict(zip(graph.inputs, inputs, strict=True))
        self._uses = Counter([*graph.outputs, *kept, *(name for node in graph.nodes for name in node.inputs)])

    def __getitem__(self, name: str) -> Value:
        if name not in self.held and name not in self.graph.weights:
            raise UnavailableError(f"the file's value {name} is neither computed nor a dense weight")
        return self.held[name] if name in self.held else self.graph.weight(name)

    def inputs_of(self, node: OnnxNode) -> dict[str, Value]:
        return {name: self[name] for name in node.inputs}

    def advance(self, node: OnnxNode, results: Sequence[Value]) -> None:
        self.held.update((name, value) for name, value in zip(node.outputs, results, strict=True) if self._uses[name])
        self._uses.subtract(node.inputs)
        for name in node.inputs:
            if not self._uses[name]:
                self.held.pop(name, None)

    def computed(self, names: Sequence[str], check: Callable[[], None]) -> dict[str, Value]:
        """These values, which must be `kept`, in the file's own dtypes. It computes no further than they need."""
        walk = self.compute(wide=False)
        while not all(name in self.held or name in self.graph.weights for name in names) and next(walk, None):
            check()
        return {name: self[name] for name in names}

    def compute(self, *, wide: bool = True) -> Iterator[tuple[OnnxNode, list[Value]]]:
        """Every node in turn, with its results. Raises NotComputable."""
        for node in self.graph.nodes:
            results = self.graph.compute(node, self.inputs_of(node), wide=wide)
            self.advance(node, results)
            yield node, results


def is_float(value: Value) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.name in ("float16", "bfloat16", "float32", "float64")


def widened(value: Value) -> Value:
    if isinstance(value, list):
        return list(map(widened, value))
    return value.astype(np.float64, copy=False) if is_float(value) else value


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


def _arrays(results: Any) -> list[Value]:
    return [result if isinstance(result, list) else np.asarray(result) for result in results]


def _like(name: str, value: np.ndarray) -> ValueInfoProto:
    from onnx import helper

    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)


def _nodes(graph: GraphProto) -> list[OnnxNode]:
    """In an order in which they can be computed. Some converters add theirs at the end."""
    seen = Counter[tuple[str, str]]()
    nodes = []
    for proto in graph.node:
        place = _operator_and_module(proto)
        nodes.append(OnnxNode(proto, Site(*place, seen[place]), _reads(proto), tuple(filter(None, proto.output))))
        seen[place] += 1
    made_by = {name: index for index, node in enumerate(nodes) for name in node.outputs}
    needs = {index: [made_by[name] for name in node.inputs if name in made_by] for index, node in enumerate(nodes)}
    if all(earlier < index for index in needs for earlier in needs[index]):
        return nodes
    try:
        return [nodes[index] for index in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError:
        raise UnavailableError("the file's nodes depend on each other in a circle") from None


def _reads(node: NodeProto) -> tuple[str, ...]:
    names = list(node.input)
    for graph in (graph for each in node.attribute for graph in (*each.graphs, *[each.g] * each.HasField("g"))):
        own = {value.name for value in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        read = [*(name for inner in graph.node for name in _reads(inner)), *(value.name for value in graph.output)]
        names += [name for name in read if name not in own]
    return tuple(dict.fromkeys(filter(None, names)))


def _operator_and_module(node: NodeProto) -> tuple[str, str]:
    """torch's exporter notes both on each node. Its older exporter names a node such as /layer.0/dense/MatMul."""
    notes = {entry.key: str(entry.value) for entry in node.metadata_props}
    operator = re.search(r"target=torch\.ops\.(\w+\.\w+\.\w+)", notes.get("pkg.torch.onnx.fx_node", ""))
    module = _module_path(str(node.name).split("/")[1:-1]) if str(node.name).startswith("/") else ""
    with contextlib.suppress(ValueError, SyntaxError, IndexError, TypeError, KeyError, MemoryError, RecursionError):
        module = str(ast.literal_eval(notes["pkg.torch.onnx.name_scopes"])[-2])
    return operator[1] if operator else f"onnx.{node.op_type}", module


def _module_path(scopes: Sequence[str]) -> str:
    """A numbered module's scope repeats its parent's name, so /layer1/layer1.0/conv1 is layer1.0.conv1."""
    kept: list[str] = []
    for scope in scopes:
        if kept and re.fullmatch(rf"{re.escape(kept[-1])}(\.\d+)+", scope):
            kept.pop()
        kept.append(scope)
    return ".".join(kept)
