"""A method's kernels and delegates as nodes. It is written again to tap or cut them, so no event tracer is needed."""

from __future__ import annotations

import functools
import hashlib
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from workbench.formats.arrays import to_array, to_tensor
from workbench.formats.graph import FileGraph, FileNode, Value
from workbench.formats.pte.audit.declared import TensorSpec
from workbench.formats.pte.audit.methods import scalar_type_of
from workbench.formats.pte.audit.schema import package_file
from workbench.formats.pte.evaluators import COPIES, TorchDecompositions, TorchKernels, named_operands
from workbench.formats.pte.steps import SCALAR_FIELDS, Argument, NotAGraph, Step, Steps
from workbench.formats.pte.writing import ALIGNMENT, Table, aligned, program_bytes
from workbench.graph.ir import Site
from workbench.results.errors import UnavailableError

_MOST_ELEMENTS = 1 << 30  # in all its tensors, which a tapped run holds at once
_NO_ONE_RESULT = re.compile(r"aten::(empty|randn?|native_dropout)\.")
_MOVES_VALUES = re.compile(r"\w*_copy|clone|_clone_dim_order")
_JUMPS = re.compile(r"floor\w*|ceil|round|trunc|sign|fmod|remainder|argm(ax|in)|topk|bucketize|eq|ne|[lg][et]")
_PRODUCTS = ("mm", "bmm", "addmm", "convolution")
_LOOKUPS = {"embedding": (0, None, 1), "index_select": (0, 1, 2), "gather": (0, 1, 2)}  # table, dimension, indices
_MAKE_FILE = """import torch
from executorch.exir import to_edge_transform_and_lower

def compute({parameters}):
    {lines}

def make_file(inputs, constants):
    held = {{name: torch.from_numpy(x) for name, x in constants.items()}}

    class Nodes(torch.nn.Module):
        def forward(self, *tensors):
            return compute(**dict(zip(inputs, tensors)), **held)

    program = torch.export.export(Nodes(), tuple(map(torch.from_numpy, inputs.values())))
    return to_edge_transform_and_lower(program).to_executorch().buffer
"""


class PteGraph(FileGraph):
    """Raises NotAGraph for an operator that is not one of ExecuTorch's own, since the file may be a stranger's."""

    def __init__(self, path: Path, method: str, steps: Steps) -> None:
        kernels = [step.operator for step in steps.steps if not step.delegate]
        if not all(each in _own_kernels() and not _NO_ONE_RESULT.match(each) for each in kernels):
            raise NotAGraph
        if sum(math.prod(spec.shape) for spec in steps.specs.values()) > _MOST_ELEMENTS:
            raise NotAGraph
        self._method, self._specs, self._stored = method, steps.specs, steps.weights
        weights = {name: steps.specs[name].shape for name in steps.weights}
        super().__init__(path, _nodes(steps), steps.inputs, steps.outputs, weights)
        self.evaluators = (TorchKernels(steps.specs), TorchDecompositions(steps.specs))

    def weight(self, name: str) -> np.ndarray:
        spec = self._specs[name]
        dtype = to_array(torch.empty(0, dtype=getattr(torch, spec.dtype))).dtype
        in_memory = np.frombuffer(self._stored[name].read(), dtype).reshape([spec.shape[i] for i in spec.dim_order])
        return in_memory.transpose(np.argsort(spec.dim_order))

    def write(self, nodes: Sequence[FileNode], fed: Mapping[str, Value], outputs: Sequence[str]) -> Path:
        return self._write(nodes, list(fed), {}, outputs)

    def write_part(self, nodes: Sequence[FileNode], given: Mapping[str, Value], outputs: Sequence[str]) -> Path:
        return self._write(nodes, [name for name in given if name in self.varying], given, outputs)

    def script(self, nodes: Sequence[FileNode], names: Mapping[str, str]) -> str:
        made = {name for node in nodes for name in node.outputs}
        lines = [self._line(node.parsed, names) for node in nodes]
        lines.append(f"return [{', '.join(names[name] for name in nodes[-1].outputs)}]")
        parameters = ", ".join(new for name, new in names.items() if name not in made)
        return _MAKE_FILE.format(parameters=parameters, lines="\n    ".join(lines))

    def index_limits(self, node: FileNode) -> Mapping[str, int]:
        operands = node.parsed.operands
        table, dimension, indices = _LOOKUPS.get(_short_name(node.parsed), (0, None, len(operands)))
        if indices >= len(operands) or not operands[table].names or not operands[indices].names:
            return {}
        shape = self._specs[operands[table].names[0]].shape
        axis = operands[dimension].value if dimension else 0
        return {operands[indices].names[0]: shape[axis]} if axis in range(-len(shape), len(shape)) else {}

    def _line(self, step: Step, names: Mapping[str, str]) -> str:
        def spelled(argument: Argument) -> str:
            if argument.kind == "Tensor":
                return names[argument.value]
            if argument.kind.endswith("TensorList"):
                return f"[{', '.join(names.get(name, 'None') for name in argument.value)}]"
            if argument.kind == "Double" and not math.isfinite(argument.value):
                return f"float('{argument.value}')"
            return repr(list(argument.value) if argument.kind.endswith("List") else argument.value)

        if step.delegate:
            raise UnavailableError("A delegate's part of the file cannot be written without its weights.")
        results = ", ".join(names.get(name, "_") for name in step.results)
        dtype = f"torch.{self._specs[step.results[0]].dtype}"
        if step.operator in COPIES:
            return f"{results} = {spelled(step.operands[0])}.to({dtype}, copy=True)"
        words = []
        try:
            for parameter, operand in named_operands(step):
                word = dtype if parameter.name == "dtype" and operand.kind == "Int" else spelled(operand)
                words.append(f"{parameter.name}={word}" if parameter.kwarg_only else word)
        except (AttributeError, ValueError):
            raise UnavailableError(f"This PyTorch has no {step.operator} with the file's arguments.") from None
        if step.arguments[-1].kind != "Tensor":
            results = f"[{results}]"
        return f"{results} = torch.ops.aten.{_short_name(step)}({', '.join(words)})"

    def _write(
        self, nodes: Sequence[FileNode], fed: Sequence[str], held: Mapping[str, Value], outputs: Sequence[str]
    ) -> Path:
        steps = [node.parsed for node in nodes]
        plan = _PlanWriter(self._specs)
        for name in [*fed, *(name for step in steps for name in step.results)]:
            plan.add_tensor(name)
        for name in dict.fromkeys([*(name for node in nodes for name in node.inputs), *outputs]):
            if name not in plan.tensors:
                plan.add_tensor(name, held[name] if name in held else self.weight(name))
        delegates = [step.delegate for step in steps if step.delegate]
        content = program_bytes(
            plan.table(self._method, steps, fed, outputs),
            plan.constants,
            [each.payload.read() for each in delegates],
            {key: stored.read() for each in delegates for key, stored in each.weights.items()},
        )
        path = self.path.with_name(f"{hashlib.sha256(content).hexdigest()[:16]}.pte")
        if not path.exists():
            path.write_bytes(content)
        return path


class _PlanWriter:
    """No two tensors share memory, so each still holds its value when the call ends."""

    def __init__(self, specs: Mapping[str, TensorSpec]) -> None:
        self.tensors: dict[str, int] = {}
        self.constants: list[bytes] = []
        self._specs = specs
        self._values: list[Table] = []
        self._memory = 0

    def add_tensor(self, name: str, constant: Value | None = None) -> None:
        spec = self._specs[name]
        dtype = getattr(torch, spec.dtype)
        table = {"scalar_type": scalar_type_of(spec.dtype), "sizes": spec.shape, "dim_order": spec.dim_order}
        if constant is None:
            high, low = divmod(self._memory, 1 << 32)
            where: Table = {"allocation_info": {"memory_id": 1, "memory_offset_low": low, "memory_offset_high": high}}
            self._memory += aligned(math.prod(spec.shape) * dtype.itemsize)
        else:
            self.constants.append(to_array(to_tensor(constant).to(dtype)).transpose(spec.dim_order).tobytes())
            where = {"data_buffer_idx": len(self.constants)}
        self.tensors[name] = self._add("Tensor", {**table, **where})

    def table(self, method: str, steps: Sequence[Step], inputs: Sequence[str], outputs: Sequence[str]) -> Table:
        operators = list(dict.fromkeys(step.operator for step in steps if not step.delegate))
        calls = []
        delegates: list[Table] = []
        for step in steps:
            arguments = list(map(self._argument, step.arguments))
            if step.delegate is None:
                calls.append(("KernelCall", {"op_index": operators.index(step.operator), "args": arguments}))
                continue
            calls.append(("DelegateCall", {"delegate_index": len(delegates), "args": arguments}))
            options = [{"key": key, "value": value} for key, value in step.delegate.options.items()]
            payload = {"location": "SEGMENT", "index": 1 + len(delegates)}
            delegates.append({"id": step.operator, "processed": payload, "compile_specs": options})
        return {
            "name": method,
            "values": self._values,
            "inputs": [self.tensors[name] for name in inputs],
            "outputs": [self.tensors[name] for name in outputs],
            "chains": [{"instructions": [{"instr_args": call} for call in calls]}],
            "operators": [dict(zip(("name", "overload"), each.split("."), strict=True)) for each in operators],
            "delegates": delegates,
            "non_const_buffer_sizes": [0, self._memory + ALIGNMENT],  # XNNPACK reads a little past a tensor's end.
        }

    def _argument(self, argument: Argument) -> int:
        kind, value = argument.kind, argument.value
        if kind == "Tensor":
            return self.tensors[value]
        if kind.endswith("TensorList"):
            return self._add(kind, {"items": [self.tensors.get(name, -1) for name in value]})
        if kind == "IntList":
            return self._add(kind, {"items": [self._add("Int", {"int_val": item}) for item in value]})
        if kind.endswith("List"):
            return self._add(kind, {"items": value})
        return self._add(kind, {SCALAR_FIELDS[kind]: value} if kind in SCALAR_FIELDS else {})

    def _add(self, kind: str, table: Table) -> int:
        self._values.append({"val": (kind, table)})
        return len(self._values) - 1


def _nodes(steps: Steps) -> list[FileNode]:
    """A result that nothing reads, such as the indices of a pooling, is no output of its node."""
    read = {*steps.outputs, *(name for step in steps.steps for each in step.operands for name in each.names)}
    seen = Counter[str]()
    nodes = []
    for step in steps.steps:
        op, name = step.operator.replace("::", "."), _short_name(step)
        inputs = tuple(dict.fromkeys(each for operand in step.operands for each in operand.names))
        outputs = tuple(each for each in step.results if each in read) or step.results[:1]
        # A cast to integers, and the index of a largest value, can jump.
        rounds = not step.delegate and any("float" not in steps.specs[each].dtype for each in outputs)
        nodes.append(
            FileNode(
                op,
                f"instruction_{step.instruction}",
                Site(op, "", seen[op]),
                inputs,
                outputs,
                parsed=step,
                reads_only_shapes=name == "full_like",
                moves_values=bool(_MOVES_VALUES.fullmatch(name)),
                jumps=bool(_JUMPS.fullmatch(name)) or rounds,
                is_product=name in _PRODUCTS,
            )
        )
        seen[op] += 1
    return nodes


def _short_name(step: Step) -> str:
    return step.operator.partition("::")[2].partition(".")[0]


@functools.cache
def _own_kernels() -> frozenset[str]:
    listed = package_file("kernels/portable/functions.yaml").read_text(encoding="utf-8")
    return frozenset([*COPIES, *(f"aten::{name}" for name in re.findall(r"^- op: (\w+\.\w+)", listed, re.MULTILINE))])
