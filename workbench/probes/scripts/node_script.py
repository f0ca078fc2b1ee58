"""Writes failing nodes of an ONNX file as repro.py, with seeded random values in place of the user's."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from workbench.backends.recipes.printer import print_recipe
from workbench.graph.onnx_graph import OnnxNode, is_float
from workbench.numerics.floor import error_of
from workbench.numerics.metrics import rms
from workbench.probes.locating.node_search import FailingNodes
from workbench.probes.scripts.reproducer import plugin_lines, preamble
from workbench.results.errors import UnavailableError

# A constant that is this short, or that one of these nodes reads, is a setting: a shape, an axis, a scale, a bound.
_LONGEST_SETTING = 16
_READ_SETTINGS = ("Resize", "Upsample", "OneHot")
_ELSE_TOLERANCE = 0.01  # of the output's RMS, for an error that has no size

_BODY = """

import numpy as np
from onnx import ValueInfoProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

random = np.random.default_rng(0)
inputs = {{{inputs}}}
constants = {{{constants}}}
nodes = [{nodes}]


def model(inputs, constants):
    kinds = {{name: helper.np_dtype_to_tensor_dtype(x.dtype) for name, x in inputs.items()}}
    takes = [helper.make_tensor_value_info(name, kinds[name], x.shape) for name, x in inputs.items()]
    weights = [numpy_helper.from_array(x, name) for name, x in constants.items()]
    graph = helper.make_graph(nodes, "repro", takes, [ValueInfoProto(name=name) for name in nodes[-1].output], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid(*each) for each in {opsets}], ir_version={ir})


wide = {{name: x.astype("float64") if x.dtype.kind == "f" else x for name, x in (inputs | constants).items()}}
expected = ReferenceEvaluator(model(wide, {{}})).run(None, wide)
{plugin}if "--cpu" in sys.argv:  # ONNX's own evaluator
    outputs = ReferenceEvaluator(model(inputs, constants)).run(None, inputs)
else:
    run = load(model(inputs, constants).SerializeToString())
{on_error}    outputs = [y.numpy() for y in run(*map(torch.tensor, inputs.values()))]
for y, e in zip(outputs, expected):
    wrong = y.shape != e.shape or ~np.isclose(y, e, rtol=0, atol={tolerance:.1g}, equal_nan=True)
    if np.any(wrong):
        sys.exit(f"Wrong: got {{y[wrong].ravel()[:4]}}, expected {{e[wrong].ravel()[:4]}}")
print("The fault did not show.")
"""
_ERROR_IS_THE_FAULT = "    sys.excepthook = sys.__excepthook__  # from here on, an error is the fault\n"


def write_node_script(failing: FailingNodes) -> str:
    """Raises UnavailableError for nodes that a script cannot spell."""
    graph, replay = failing.graph, failing.replay
    everything = dict.fromkeys([*failing.given, *(name for node in failing.nodes for name in node.outputs)])
    names = {"": "", **{name: f"v{index}" for index, name in enumerate(everything)}}  # The file's may be private.
    settings = {name for node in failing.nodes if node.proto.op_type in _READ_SETTINGS for name in node.proto.input}
    lines: dict[bool, list[str]] = {True: [], False: []}
    for name, value in failing.given.items():
        varies = name in graph.varying
        # Shapes and axes are int64 or int32 vectors. A narrower or a deeper tensor of integers is a quantized weight.
        is_index = not is_float(value) and value.itemsize >= 4 and value.ndim <= 1
        is_short = value.size <= (_LONGEST_SETTING if name in settings or is_index else 1)
        lines[varies].append(f"{names[name]!r}: {_literal(value) if is_short and not varies else _random(value)}")
    domains = {"", *(node.proto.domain for node in failing.nodes)}
    body = _BODY.format(
        inputs=_listed(lines[True]),
        constants=_listed(lines[False]),
        nodes=_listed([_made(node, names) for node in failing.nodes]),
        opsets=[(each.domain, each.version) for each in graph.model.opset_import if each.domain in domains],
        ir=max(graph.model.ir_version, 4),
        plugin="".join(f"{line}\n" for line in plugin_lines(replay)),
        on_error=_ERROR_IS_THE_FAULT * (replay.conditions.status == "refused"),
        tolerance=_tolerance(failing),
    )
    return preamble(replay, replay.conditions.status, print_recipe(replay.target.backend.load_file).rstrip()) + body


def _tolerance(failing: FailingNodes) -> float:
    """Midway, by ratio, between what rounding explains and what the engine did."""
    if not (floors := failing.replay.call.floors):
        return 1e30
    allowed, (result,) = max(floor.peak for floor in floors), failing.replay.attempts(1)
    pairs = [(y, floor) for y, floor in zip(result.outputs, floors, strict=False) if y.shape == floor.expected.shape]
    observed = max((error_of(y, floor).abs().max().item() for y, floor in pairs if y.numel()), default=math.nan)
    if 0 < observed < math.inf:
        return math.sqrt(allowed * observed)
    return max(allowed, _ELSE_TOLERANCE * rms(floors[0].expected.double().nan_to_num(0.0, 0.0, 0.0)))


def _made(node: OnnxNode, names: dict[str, str]) -> str:
    proto = node.proto
    arguments = [repr(proto.op_type), repr([names[n] for n in proto.input]), repr([names[n] for n in proto.output])]
    arguments += [f"domain={proto.domain!r}"] * bool(proto.domain)
    if attributes := dict(_attributes(node)):
        arguments.append(f"**{attributes!r}")
    return f"helper.make_node({', '.join(arguments)})"


def _attributes(node: OnnxNode) -> Iterator[tuple[str, object]]:
    from onnx import helper

    for attribute in node.proto.attribute:
        value = helper.get_attribute_value(attribute)
        if not all(isinstance(item, int | float | bytes) for item in (value if isinstance(value, list) else [value])):
            raise UnavailableError(f"A script cannot hold the {attribute.name} of {node}, which may be private.")
        yield attribute.name, value.decode(errors="replace") if isinstance(value, bytes) else value


def _literal(value: np.ndarray) -> str:
    items = value.tolist() if not is_float(value) or np.isfinite(value).all() else value.astype(str).tolist()
    return f"np.array({items!r}, {value.dtype.name!r})" + f".reshape({value.shape})" * (not value.size)


def _random(value: np.ndarray) -> str:
    """With the real values' mean and spread, to two digits."""
    finite = value[np.isfinite(value)].astype(np.float64) if value.size else np.zeros(1)
    finite = finite if finite.size else np.zeros(1)
    if is_float(value):
        drawn = f"normal({finite.mean():.2g}, {finite.std():.2g}, {value.shape})"
    else:
        drawn = f"integers({int(finite.min())}, {int(finite.max())}, {value.shape}, endpoint=True)"
    return f"random.{drawn}.astype({value.dtype.name!r})"


def _listed(items: list[str]) -> str:
    return "".join(f"\n    {item}," for item in items) + "\n" * bool(items)
