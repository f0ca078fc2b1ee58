"""Writes a reduced case as repro.py."""

from __future__ import annotations

import math
import re
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from workbench.backends.executorch.remote.variables import as_set_here
from workbench.backends.protocol import GIVEN_VARIABLES, OwnDevice
from workbench.cases.torch_settings import DEFAULT_DTYPE
from workbench.environment.redact import SECRET, redact
from workbench.graph import ops
from workbench.graph.ir import DEFINED_IN
from workbench.graph.programs.program import IMPORTS
from workbench.graph.programs.source import forward_lines, variable_names
from workbench.graph.sizes import source_of
from workbench.judging.replay import Replay
from workbench.numerics.rounding import Contrast
from workbench.probes.locating.subgraph import FailingSubgraph
from workbench.probes.scripts.shrinking import Synthetic
from workbench.results.records import Status
from workbench.worker.protocol.forms import StageForm

DATA_FILE = "repro_data.pt"
_RELIABLE_RATE = 0.9  # A fault that shows this often needs only one launch of the script.
_SECONDS_TO_START, _LONGEST_CALL = 30, 600  # for a child process, before it counts as hung

_HEAD = '''\
"""Exits 1 while the fault shows, 0 once it does not, and 3 on an error. --cpu swaps the engine for the CPU."""
import {modules}

sys.excepthook = lambda *error: (traceback.print_exception(*error), os._exit(3))
'''
_IN_CHILDREN = """\
if "--child" not in sys.argv:  # {why}
    for launch in range({launches}):
        try:
            status = subprocess.run([sys.executable, *sys.argv, "--child"], timeout={timeout}).returncode
        except subprocess.TimeoutExpired:
            status = 1
        if status:
            sys.exit(3 if status == 3 else 1)
    sys.exit(0)
"""
_WITH_INPUTS = """\


def with_inputs(run):  # it writes in place, so its inputs are checked too
    return lambda *inputs: [*run(*(copies := copy.deepcopy(inputs))), *copies]

"""
_AFTER_THE_SAME_STEPS = """\
reference = with_inputs(copy.deepcopy(model))  # it keeps state, so the reference takes the same steps
expected = [reference(*step) for step in {steps}][-1]"""
_CHECK_OF_WORST = """\
for y, e in zip(run(*inputs), expected):
    wrong = y.shape != e.shape or ~torch.isclose(y.double(), e.double(), rtol=0, atol={tolerance}, equal_nan=True)
    if wrong is True or wrong.any():
        sys.exit(f"Wrong: got {{y[wrong].flatten()[:4].tolist()}}, expected {{e[wrong].flatten()[:4].tolist()}}")"""
_CHECK_OF_RMS = """\
y, e = run(*inputs)[{index}]{size}.double(), expected[{index}]{size}.double()
error = ((y - e) / (e.abs() + {offset}))[e.isfinite()].square().mean().sqrt().item()
if not error <= {tolerance:.3g}:
    sys.exit(f"Wrong: the relative RMS error is {{error:.2g}}, where rounding gives {sound:.2g}")"""
_CHECK_OF_STEPS = """\
steps = ((run(*inputs)[0] - expected[0]).abs() / {step:.6g}).round()
if not (steps.max() <= 1{few}):
    sys.exit(f"Wrong: {{(steps > 0).float().mean():.0%}} of the values are off, by up to {{steps.max():.0f}} steps")"""
_CHECK_OF_DTYPES = """\
if (dtypes := [y.dtype for y in run(*[x.clone() for x in inputs])[:{count}]]) != {dtypes}:
    sys.exit(f"Wrong: got {{dtypes}}, expected {dtypes}")"""
_CHECK_OF_INPUTS = """\
run(*(given := [x.to({device}, copy=True) for x in inputs]))
if not all(torch.allclose(given[i].cpu(), inputs[i], rtol=0, atol=0, equal_nan=True) for i in {kept}):
    sys.exit("Wrong: the call changed an input that the model leaves alone")"""
_CHECK_OF_MEMORY = """\
outputs = bare(*(given := [x.clone() for x in inputs]))
memory = [x.untyped_storage().data_ptr() for x in (*given, *model.buffers(), *model.parameters())]
if any(outputs[i].untyped_storage().data_ptr() in memory for i in {own}):
    sys.exit("Wrong: an output shares its memory with an input or a buffer, where the model gives a copy")"""


def check_of_worst(tolerance: float) -> list[str]:
    """The script's lines that fail if any element is further off than this."""
    return _CHECK_OF_WORST.format(tolerance=f"{min(tolerance, 1e30):.1g}").splitlines()


def check_of_rms(index: int, contrast: Contrast, *, by_size: bool) -> list[str]:
    """The script's lines that fail if that output is nearer to what the engine gave than to a sound one."""
    tolerance, size = (contrast.observed + contrast.sound) / 2, ".abs()" * by_size
    return _CHECK_OF_RMS.format(index=index, size=size, tolerance=tolerance, **vars(contrast)).splitlines()


def check_of_steps(step: float, errors: torch.Tensor) -> list[str]:
    """The script's lines for a quantized output. If none of `errors` is over a step, it is their number that tells."""
    steps = (errors.abs() / step).round()
    few = "" if steps.max() > 1 else f" and steps.mean() < {steps.mean() / 2:.2g}"
    return _CHECK_OF_STEPS.format(step=step, few=few).splitlines()


def write_script(
    replay: Replay, subgraph: FailingSubgraph, case: Synthetic | None, check: Sequence[str], *, plain: bool
) -> str:
    """`replay` is the subgraph's. With no `case`, the script loads the subgraph's real tensors from DATA_FILE."""
    graph, target = subgraph.graph, replay.target
    names = variable_names(graph)
    forward = subgraph.program.forward_lines(names) if subgraph.program else forward_lines(graph, names, plain=plain)
    quantized = any(ops.is_quantization(node.site) for node in replay.call.graph.nodes)

    recipe = target.recipe()
    extra = "".join(f"{line}\n" for name, line in IMPORTS.items() if re.search(rf"\b{name}\.", "\n".join(forward)))
    namespaces = {node.site.op.partition(".")[0] for node in replay.call.graph.nodes}
    extra += "".join(f"import {module}\n" for namespace, module in DEFINED_IN.items() if namespace in namespaces)
    recipe = re.sub(
        "^import torch\n",
        lambda match: match[0] + extra,
        recipe,
        count=1,
        flags=re.M,
    )
    parts = [preamble(replay, subgraph.status, recipe), f"\n\n{_model(subgraph, names, case, forward)}\n\n"]
    parts.append("\n".join(_main(replay, subgraph, names, case, check, quantized)) + "\n")
    return _with_home_as_tilde("".join(parts))


def preamble(replay: Replay, status: Status, recipe: str) -> str:
    """A script up to the end of its recipe: the variables, and the child processes that this fault needs."""
    target, repeats = replay.target, replay.conditions.attempts_per_process
    launches = math.ceil(replay.attempts_needed / repeats) if replay.conditions.rate < _RELIABLE_RATE else 1
    ends_process = status in ("crash", "hang")
    in_children = ends_process or launches > 1 or bool(target.extra_env)  # the allocator reads its variable at start
    modules = [
        "copy",
        "os",
        *["runpy"] * str(target.spec.get("plugin")).endswith(".py"),
        *["subprocess"] * in_children,
        "sys",
        "traceback",
    ]
    recipe = re.sub(rf"^import ({'|'.join(modules)})\n+", "", recipe, flags=re.M)
    parts = [_HEAD.format(modules=", ".join(modules))]
    variables = {**target.spec.env, **target.extra_env}
    if variables and target.spec.get("via"):
        variables = as_set_here(variables)
        variables[GIVEN_VARIABLES] = " ".join(variables)
    parts += [_setting(name, value) for name, value in variables.items()]
    if in_children:
        why = f"a {status} must not take this script with it" if ends_process else "it needs fresh processes"
        timeout = round(_SECONDS_TO_START + min(_LONGEST_CALL, target.timeout(replay.call.job, True)))
        parts.append(_IN_CHILDREN.format(why=why, launches=launches, timeout=timeout))
    if target.history.plugin_first:
        parts.append("\n".join(_importing(target.spec.get("plugin"), "  # the plugin must come before torch")) + "\n")
    return "".join([*parts, recipe])


def secret_variables(variables: Mapping[str, str]) -> dict[str, str]:
    """Those that the script leaves to whoever runs it, since people attach it to public issues."""
    return {name: value for name, value in variables.items() if SECRET in redact(f"{name}={value}")}


def _setting(name: str, value: str) -> str:
    if secret_variables({name: value}):
        return f"# It was run with {name!r} set. The value is secret, and is left out.\n"
    home = str(Path.home())
    if len(home) > 1 and f"{home}/" in value and "~" not in value:
        return f"os.environ[{name!r}] = {value.replace(f'{home}/', '~/')!r}.replace('~', os.path.expanduser('~'))\n"
    return f"os.environ[{name!r}] = {value!r}\n"


def plugin_lines(replay: Replay) -> list[str]:
    """They import the SPEC's plugin, unless the preamble has."""
    plugin = replay.target.spec.get("plugin")
    return _importing(plugin) if plugin and not replay.target.history.plugin_first else []


def _importing(plugin: str, comment: str = "") -> list[str]:
    lines = [f'if "--cpu" not in sys.argv:{comment}']
    if not plugin.endswith(".py"):
        return [*lines, f"    import {plugin}"]
    # It may import its neighbours, as it could in the worker.
    lines.append(f"    sys.path.insert(0, os.path.dirname(plugin := os.path.expanduser({plugin!r})))")
    return [*lines, "    loaded = runpy.run_path(plugin)  # kernels stay registered only while their library is held"]


def _model(subgraph: FailingSubgraph, names: dict[str, str], case: Synthetic | None, forward: Sequence[str]) -> str:
    graph, state, setup = subgraph.graph, subgraph.program.state if subgraph.program else (), list[str]()
    for name, tensor in graph.constants.items():
        *steps, last = case.fills[name].lines("w", graph.layouts[name]) if case else [f"w = data[{names[name]!r}]"]
        if last.startswith("w = "):
            last = last.removeprefix("w = ")
        else:
            steps, last = [*steps, last], "w"
        holder = (
            f"torch.nn.Parameter({last}, requires_grad=False)"
            if tensor.is_floating_point() and name not in state
            else f"torch.nn.Buffer({last})"
        )
        setup += [*steps, f"self.{names[name]} = {holder}"]
    text = "class Model(torch.nn.Module):\n"
    if setup:
        text += "    def __init__(self):\n" + _indented(["super().__init__()", *setup], 2) + "\n\n"
    arguments = "".join(f", {names[name]}" for name in graph.inputs)
    return f"{text}    def forward(self{arguments}):\n{_indented(forward, 2)}\n"


def _main(
    replay: Replay,
    subgraph: FailingSubgraph,
    names: dict[str, str],
    case: Synthetic | None,
    check: Sequence[str],
    quantized: bool,
) -> list[str]:
    graph = subgraph.graph
    arguments = f"({', '.join(names[name] for name in graph.inputs)}{',' * (len(graph.inputs) == 1)})"
    if case is None:
        lines = [f"data = torch.load(os.path.join(os.path.dirname(__file__), {DATA_FILE!r}), weights_only=True)"]
        lines += ["model, inputs, earlier = Model().eval(), data['inputs'], data['earlier']"]
    else:
        lines = ["torch.manual_seed(0)", "model = Model().eval()", *["earlier = []"] * bool(case.earlier)]
        for call in case.earlier:
            lines += [
                line
                for name, (fill, layout) in zip(graph.inputs, call, strict=True)
                for line in fill.lines(names[name], layout)
            ]
            lines.append(f"earlier.append({arguments})")
        lines += [line for name in graph.inputs for line in case.fills[name].lines(names[name], graph.layouts[name])]
        lines.append(f"inputs = {arguments}")

    wide = "float" if quantized else "double"  # torchao refuses float64
    typed = any(
        isinstance(value, torch.dtype) and value.is_floating_point
        for n in replay.call.graph.nodes
        for value in (*n.args, *n.kwargs.values())
    )
    exact = f"copy.deepcopy(model).{wide}()(*[x.{wide}() if x.is_floating_point() else x for x in inputs])"
    lines.append("torch.set_grad_enabled(False)")
    flags = replay.target.torch_settings.lines()
    if DEFAULT_DTYPE in flags:  # It comes after the tensors, which are drawn in float32.
        lines.append(flags.pop(DEFAULT_DTYPE))
    writes = subgraph.program and any(step.beyond_graph == "writes in place" for step in subgraph.program.steps)
    lines.append(_WITH_INPUTS if writes else f"expected = {'model(*inputs)' if typed else exact}")
    if writes and replay.call.step:
        lines.append(_AFTER_THE_SAME_STEPS.format(steps="(*earlier, inputs)" if subgraph.earlier else "[inputs]"))
    elif writes:
        lines.append("expected = with_inputs(model)(*inputs)")
    example, job = "inputs", replay.call.job
    if isinstance(job.model, StageForm) and job.model.sizes:
        lines.append(f"model.dynamic_shapes = {source_of(job.model.sizes)}")
        fitting = (f"earlier[{call.sample}]" for call in replay.earlier if call.job.inputs is job.example)
        example = next(fitting, example)
    lines += plugin_lines(replay)
    if flags:
        lines += ['if "--cpu" not in sys.argv:  # as the model\'s caller had set them', _indented([*flags.values()], 1)]
    lines.append(f'run = model if "--cpu" in sys.argv else load(model, {example})')
    own_memory = replay.call.job.aftermath.own_memory if replay.target.history.shares_memory else ()
    if own_memory:
        lines.append("bare = run")
    if writes:
        lines.append("run = with_inputs(run)")
    if replay.dies and subgraph.status != "hang":
        lines.append("sys.excepthook = sys.__excepthook__  # from here on, an error is the fault")

    body = ["for others in earlier:  # it fails only after these calls", "    run(*others)"] if subgraph.earlier else []
    device = '"cpu"'
    if replay.target.can(OwnDevice):
        device += f' if "--cpu" in sys.argv else {replay.target.backend.own_device!r}'
    if replay.conditions.memory_fill and replay.target.can(OwnDevice):
        dtype = replay.call.output_dtype(0)
        body += [
            f"device = {device}",
            f'junk = [torch.full(e.shape, float("nan"), dtype={dtype}, device=device) for e in expected * 8]',
            "del junk  # the allocator hands these blocks out again",
        ]
    if replay.target.history.retypes and (dtypes := list(replay.call.job.dtypes[: replay.call.returned])):
        body += _CHECK_OF_DTYPES.format(dtypes=dtypes, count=len(dtypes)).splitlines()
    if replay.target.history.overwrites and (kept := replay.call.job.aftermath.kept_inputs):
        body += _CHECK_OF_INPUTS.format(device=device, kept=list(kept)).splitlines()
    if own_memory:
        body += _CHECK_OF_MEMORY.format(own=list(own_memory)).splitlines()
    body += check
    if (repeats := replay.conditions.attempts_per_process) > 1:
        body = [f"for repeat in range({repeats}):  # it does not fail every time", *_indented(body, 1).splitlines()]
    return [*lines, *body, 'print("The fault did not show.")']


def _indented(lines: Sequence[str], depth: int) -> str:
    return textwrap.indent("\n".join(lines), "    " * depth)


def _with_home_as_tilde(code: str) -> str:
    home = re.escape(str(Path.home()))
    return re.sub(rf"(?<=expanduser\(['\"]){home}(?=/)", "~", code)
