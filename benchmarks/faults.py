"""Draws the planted faults. Each is a function of its number, so that any one can be run again."""

import functools
import random
from dataclasses import dataclass

import torch
from architectures import REAL

from workbench.cases.case import samples_of, stages_of
from workbench.graph.flat import Flat, named_tensors
from workbench.graph.tracing.trace import trace

# The kernel that the device gets for each operator.
KERNELS = {
    "linear": "addmm",
    "conv2d": "convolution",
    "conv3d": "convolution",
    "layer_norm": "native_layer_norm",
    "group_norm": "native_group_norm",
    "batch_norm": "native_batch_norm",
    "gelu": "gelu",
    "silu": "silu",
    "relu": "relu",
    "add": "add",
    "add_": "add_",
    "mul": "mul",
    "upsample_nearest2d": "upsample_nearest2d",
    "cat": "cat",
    "scaled_dot_product_attention": "bmm",
}
_IN_ATTENTION = {"bmm": 2, "mul": 2, "add": 1}  # the kernels that the device gets for an attention, beside a softmax
EFFECTS = {
    "wrong": ["scale", "roll", "transpose", "spike", "noise", "zero_last_row"],
    "all-zero": ["zero", "zero_band"],
    "non-finite": ["nan_row", "inf_row"],
    "unstable": ["noise", "zero_band", "spike", "late"],
    "state-leak": ["noise", "zero_band"],
    "stale-memory": ["unwritten"],
    "lower-precision": ["narrow_output", "narrow_inputs"],
    "crash": ["crash"],
    "hang": ["hang"],
}
_SHARES = {
    "wrong": 6,
    "all-zero": 2,
    "non-finite": 2,
    "unstable": 3,
    "state-leak": 2,
    "stale-memory": 2,
    "lower-precision": 2,
    "crash": 1,
}
_CYCLE = [kind for kind, share in _SHARES.items() for _ in range(share)]


@dataclass(frozen=True)
class Planted:
    architecture: str
    dtype: str
    kind: str
    plant: dict
    guilty: frozenset  # (operator, module) of each call that the fault can strike

    @property
    def shows_as(self):
        """Later operators turn zeros into a wrong output and a spike into an overflow, so those kinds are as one."""
        symptoms = {"wrong", "all-zero", "non-finite"}
        # The simulated race is lost in every run.
        return symptoms if self.kind in symptoms or self.plant["effect"] == "late" else {self.kind}


def draw(number, cases, attempt=0):
    chance = random.Random(f"{number}/{attempt}")
    kind = "hang" if number % 50 == 49 else _CYCLE[number % len(_CYCLE)]
    architecture = chance.choice(list(REAL))
    dtype = "float32" if kind == "lower-precision" else chance.choice(["float32", "float32", "bfloat16", "float16"])
    calls = calls_of(cases(architecture))
    kernel = chance.choice(sorted({call[0] for call in calls}))
    calls = [call for call in calls if call[0] == kernel]
    _, _, module, elements = chance.choice(calls)

    plant = dict(effect=chance.choice(EFFECTS[kind]), op=kernel)
    conditions, scope = [], chance.choice(["every call", "large calls", "one module"])
    if scope == "one module":
        plant["module"], calls = module, [call for call in calls if call[2] == module]
    elif scope == "large calls" and kernel not in ("bmm", "cat"):
        conditions.append(f"call.args[{int(kernel == 'addmm')}].numel() >= {elements}")
        calls = [call for call in calls if call[3] >= elements]
    if plant["effect"] == "scale":
        plant["factor"] = chance.choice([1.1, 1.5, 4, 130] + [1.001, 1.01] * (dtype == "float32"))
    if plant["effect"] == "noise":
        plant.update(size=chance.choice([0.2, 1] + [0.001, 0.02] * (dtype == "float32")), fresh=kind == "unstable")
    if kind == "lower-precision":
        plant["dtype"] = chance.choice(["float16", "bfloat16"])
    if kind == "unstable" and plant["effect"] != "late":  # the rate is that of a whole run
        per_run = chance.choice([0.2, 0.3, 0.5])
        plant["launch_rate" if per_run == 0.5 and chance.random() < 0.5 else "rate"] = per_run
        if "rate" in plant:
            plant["rate"] = 1 - (1 - per_run) ** (1 / len(calls))
    if kind == "state-leak":  # right in a process's first run, and spoiled by it
        conditions.append(f"call.number >= {_per_run(cases(architecture), kernel, plant.get('module'))}")
    if conditions:
        plant["when"] = " and ".join(conditions)
    return Planted(architecture, dtype, kind, plant, struck(cases(architecture), plant, calls))


def struck(case, plant, calls):
    """The operator and module of these calls, and of others that reach the same kernel from within."""
    kernel, module = plant["op"], plant.get("module")
    within = _attentions(case, module) if kernel in _IN_ATTENTION else []
    products = [node.site for node in _graph(case).nodes if node.site.short_op == "matmul" and kernel == "bmm"]
    sites = {(site.op, site.module) for site in products if module in (None, site.module)}
    return frozenset(sites | {(op, path) for _, op, path, _ in (*calls, *within)})


def _attentions(case, module):
    return [call for call in calls_of(case) if call[0] == "bmm" and module in (None, call[2])]


def _per_run(case, kernel, module):
    own = sum(call[0] == kernel != "bmm" and module in (None, call[2]) for call in calls_of(case))
    return own + _IN_ATTENTION.get(kernel, 0) * len(_attentions(case, module))


def calls_of(case):
    """Kernel, operator, module and input size of each call whose kernel is known."""
    graph = _graph(case)
    return [
        (_kernel(node), node.site.op, node.site.module, graph.layouts[node.inputs[0]].numel)
        for node in graph.nodes
        if node.site.short_op in KERNELS and graph.layouts[node.outputs[0]].dtype == torch.float32
    ]


@functools.cache
def _graph(case):
    (model,), sample = stages_of(case.model).values(), samples_of(case.inputs)[0]
    return trace(Flat(model, sample), tuple(tensor for _, tensor in named_tensors(sample)))[0]


def _kernel(node):
    return "mm" if node.site.short_op == "linear" and len(node.inputs) == 2 else KERNELS[node.site.short_op]
