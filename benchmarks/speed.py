"""Speed and memory, each as a ratio measured in one run. Use an idle machine.

python benchmarks/speed.py [NAME ...]
"""

import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from memory import PeakMemory
from planted_device import device
from real_bugs import BUGS
from torch import nn

import workbench as wb
from workbench.backends.spec import parse_spec
from workbench.cases.load import load_case
from workbench.graph.arithmetic.reference import measure_floors
from workbench.graph.flat import Flat
from workbench.graph.tracing.trace import trace
from workbench.investigation.conduct import conduct
from workbench.investigation.request import Request
from workbench.numerics.assessment import assess
from workbench.numerics.floor import Floor
from workbench.numerics.metrics import difference, statistics
from workbench.results.control import Control
from workbench.results.records import Run

HERE = Path(__file__).resolve().parent


def timed(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def investigate(*args, **options):
    return wb.investigate(*args, out=tempfile.mkdtemp(), progress=False, **options)


def without_reports(model, inputs, backend, control=None, **options):
    request = Request(model, [parse_spec(backend)], inputs, out=tempfile.mkdtemp(), **options)
    return conduct(request, control or Control())


def in_a_fresh_process(name, *arguments):
    """Makes one call, and returns that process's peak of memory."""
    code = f"import speed; speed.{name}(*{arguments!r}); print(speed.resident_peak())"
    return int(subprocess.check_output([sys.executable, "-c", code], cwd=HERE))


def resident_peak():
    with open("/proc/self/status") as status:  # getrusage would start from the parent's peak
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))


def stack(depth, rows, norms=True):
    torch.manual_seed(0)
    # With hundreds of norms and no skip connections, rounding alone would decide the output.
    first = (lambda: nn.LayerNorm(128)) if norms else nn.Hardtanh
    layers = [layer for _ in range(depth) for layer in (first(), nn.Linear(128, 128), nn.GELU())]
    return nn.Sequential(*layers, nn.Tanh()), (torch.randn(rows, 128),)


def _bare_loop(case):
    _with_references(case)
    with torch.no_grad():
        for _ in range(20):
            nn.Sequential(*case.model.values())(*case.inputs[0])


def _bare_program():
    _bare_loop(load_case("sd-vae", {"checkpoint": "random", "size": 64}))


def repeats():
    def ratio(ours, bare):
        """The best of five for each, taken in turns, since other work only ever adds time. The cache is empty."""
        times = []
        for _ in range(5):
            os.environ["WORKBENCH_CACHE"] = tempfile.mkdtemp()
            times.append((timed(ours), timed(bare)))
        return min(pair[0] for pair in times) / min(pair[1] for pair in times)

    def command():
        words = f"investigate sd-vae --set checkpoint=random size=64 --backend cpu --runs 20 --out {tempfile.mkdtemp()}"
        subprocess.run([sys.executable, "-m", "workbench", *words.split()], check=True, capture_output=True)

    what = "20 repeats of the VAE on `cpu` ÷ a bare loop and the reference"
    yield f"{what}, as whole programs", ratio(command, lambda: in_a_fresh_process("_bare_program")), "at most 1.15"
    case = load_case("sd-vae", {"checkpoint": "random", "size": 64})
    investigate(load_case("sd-vae", {"preset": "small", "size": 32}), runs=1)  # imports
    calls = ratio(lambda: investigate(case, backend="cpu", runs=20), lambda: _bare_loop(case))
    yield "The same as calls, once both sides have done their imports", calls, "at most 1.15"


def _with_references(case):
    inputs = case.inputs[0]
    for stage in case.model.values():
        graph, outputs = trace(Flat(stage), inputs)
        measure_floors(graph, inputs)
        inputs = outputs


def large_reference():
    _with_references(load_case("sd-vae", {"preset": "small", "size": 32}))  # imports
    case = load_case("sd-vae", {"checkpoint": "random", "size": 256})
    with torch.no_grad():
        forward = min(timed(lambda: nn.Sequential(*case.model.values())(*case.inputs[0])) for _ in range(2))
    ratio = timed(lambda: _with_references(case)) / forward
    yield f"SD VAE at 256 px: trace, reference and floor ÷ one fp32 forward ({forward:.0f} s)", ratio, "at most 4"
    yield "The same: three judged runs in all", timed(lambda: investigate(case, runs=3)) / forward, "at most 8"


def large_memory():
    memory = PeakMemory()
    assert investigate("sd-vae", settings={"checkpoint": "random", "size": 512}, runs=1).verdict == "healthy"
    yield "SD VAE at 512 px on `cpu`: GiB of all processes together", memory.bytes / 2**30, "at most 8"


_PLAIN_SCRIPT = """
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime
from workbench.cases.load import load_case

case = load_case("soft-mask", {})
model, inputs = case.model, case.inputs[0]
lowered = to_edge_transform_and_lower(torch.export.export(model, inputs), partitioner=[XnnpackPartitioner()])
(got,) = Runtime.get().load_program(lowered.to_executorch().buffer).load_method("forward").execute(inputs)
assert not torch.allclose(got, model(*inputs), atol=1e-4)
"""


def script_seconds(code):
    return python_seconds(["-c", f"{code}\nprint('It ended well.')"], "It ended well.", HERE)[1]


def command_seconds(words, marker):
    return python_seconds(["-m", "workbench", *shlex.split(words)], marker, tempfile.mkdtemp())


def python_seconds(arguments, marker, folder):
    """Until the program prints a line with `marker`, and until it ends. Every cache is empty."""
    env = os.environ | {"WORKBENCH_CACHE": tempfile.mkdtemp(), "TORCHINDUCTOR_CACHE_DIR": tempfile.mkdtemp()}
    began = time.perf_counter()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([sys.executable, *arguments], text=True, cwd=folder, env=env, **pipes) as program:
        first, *_ = [time.perf_counter() - began for line in program.stdout if marker in line]
    return first, time.perf_counter() - began


def small_bug():
    """The best of three for each, taken in turns."""
    words = "investigate soft-mask --backend executorch-xnnpack"
    times = [(script_seconds(_PLAIN_SCRIPT), *command_seconds(words, "FAULTY")) for _ in range(3)]
    plain, verdict, whole = map(min, zip(*times, strict=True))
    what = f"`soft-mask` on XNNPACK ÷ a plain script that exports, runs and compares ({plain:.0f} s)"
    yield f"{what}: the verdict", verdict / plain, "at most 1.1"
    yield "The same: the whole report", whole / plain, "at most 2"


_COLD_COMPILATION = """
import torch
from real_bugs import build

case = build("symbolic_length_is_not_rounded")
with torch.no_grad():
    torch.compile(case.model)(*case.inputs[0])
"""


_PEER = """
import torch
from peers import {tool}
from real_bugs import BUGS, build

case = build("{name}")
samples = case.inputs if isinstance(case.inputs, list) else [case.inputs]
with torch.no_grad():
    if named := {tool}(case.model, samples, BUGS["{name}"].backend):
        print("Suspect:", named, flush=True)
"""


def peer_seconds(tool, name):
    return python_seconds(["-c", _PEER.format(tool=tool, name=name)], "Suspect", HERE)[0]


def real_bug_seconds(name, options=""):
    """Until the command names a suspect, and until it ends."""
    case = shlex.quote(f"{HERE / 'real_bugs.py'}:build")
    return command_seconds(f"investigate {case} --set name={name} --backend {BUGS[name].backend} {options}", "Suspect")


def beside_tap_compare():
    for name, operators in (("resize_rounds_its_scale", 4), ("pool_ignores_its_divisor", 101)):
        theirs = peer_seconds("tap_compare", name)
        ours, _ = real_bug_seconds(name, "--probes locate")
        what = f"Time to the culprit among {operators} operators on XNNPACK ÷ `tap_compare`'s ({theirs:.0f} s)"
        yield what, ours / theirs, "at most 1"


def inductor_bug():
    name = "symbolic_length_is_not_rounded"
    plain = script_seconds(_COLD_COMPILATION)
    theirs = peer_seconds("compiler_bisector", name)
    ours, whole = real_bug_seconds(name)
    yield f"An Inductor bug: time to the culprit ÷ `CompilerBisector`'s ({theirs:.0f} s)", ours / theirs, "at most 1"
    yield f"The same: the whole report ÷ a script that compiles once ({plain:.0f} s)", whole / plain, "at most 4"


_PLAIN_DECODING = """
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from executorch.runtime import Runtime
from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup, quantize_
from workbench.cases.load import load_case

case = load_case("HuggingFaceTB/SmolLM2-135M-Instruct", {"decode": 32, "prompt": "The capital of France is"})
model, prompt = case.model["decode"], case.inputs[0]
quantize_(model, Int8DynamicActivationIntxWeightConfig(weight_dtype=torch.int4, weight_granularity=PerGroup(32)))
with torch.no_grad():
    exported = torch.export.export(model, (), prompt, dynamic_shapes=case.dynamic_shapes, strict=True)
config = EdgeCompileConfig(_check_ir_validity=False)
lowered = to_edge_transform_and_lower(exported, partitioner=[XnnpackPartitioner()], compile_config=config)
program = Runtime.get().load_program(lowered.to_executorch().buffer)
forward = program.load_method("forward")
tokens, positions = prompt.values()
for _ in range(33):
    (logits,) = forward.execute([tokens, positions])
    tokens, positions = logits[:, -1:].argmax(-1), positions[-1:] + 1
"""


def decoding():
    plain = script_seconds(_PLAIN_DECODING)
    settings = "--set decode=32 'prompt=The capital of France is'"
    words = f"investigate HuggingFaceTB/SmolLM2-135M-Instruct {settings} --backend executorch-xnnpack,quantize=8da4w"
    _, whole = command_seconds(words, "HEALTHY")
    what = f"SmolLM2-135M in 8da4w, 32 steps on XNNPACK ÷ a plain export and decode ({plain:.0f} s)"
    yield what, whole / plain, "at most 2"


def samples(count):
    model, (x,) = stack(1, 4)
    return model, [(torch.randn_like(x),) for _ in range(count)]


def many_samples():
    words = f"investigate {shlex.quote(f'{__file__}:samples')} --backend cpu --set count="
    few, many = (min(command_seconds(f"{words}{count}", "HEALTHY")[1] for _ in range(2)) for count in (30, 300))
    yield f"300 samples ÷ 30 ({few:.0f} s), for four operators on `cpu`", many / few, "at most 2"


def start_up():
    for what, words, marker, target in (
        ("`--help`", "--help", "usage", 1),
        ("a wrong option is refused", "investigate sd-vae --backend cpu --rums 3", "--rums", 1),
        ("a wrong path is refused", "investigate lost.onnx --backend cpu", "lost.onnx", 1),
        ("a wrong option of a SPEC is refused", "investigate sd-vae --backend cpu,dtyp=float16", "dtyp", 1),
        ("the first row of `workbench backends`", "backends", "cpu", 2),
    ):
        yield f"Seconds until {what}", min(command_seconds(words, marker)[0] for _ in range(2)), f"at most {target}"


def _output_and_floor():
    """Made in place, so that the peak of memory is what they hold."""
    shape = (1, 100, 1000, 1000)
    expected = torch.empty(shape, dtype=torch.float64).normal_()
    output = expected.float()
    return output, Floor(expected, torch.full_like(expected, 1e-7), 5e-7, torch.float32)


def _figures(output, floor):
    return statistics(output), difference(output, floor.expected), assess(output, floor).ratio


def _output_and_figures():
    _figures(*_output_and_floor())


def _in_numpy(a, b, spread):
    finite = a[np.isfinite(a)].astype(np.float64)
    own = finite.min(), finite.max(), finite.mean(), finite.std(), np.abs(finite).max()
    counts = (a == 0).mean(), np.isnan(a).sum(), np.isinf(a).sum()
    a = a.astype(np.float64)
    error, size = np.abs(a - b), np.abs(b)
    noise, signal, worst = np.linalg.norm(error), np.linalg.norm(b), error.max()
    compared = np.ptp(b) / noise, signal / noise, np.vdot(a, b) / np.linalg.norm(a) / signal, worst
    allowance = np.maximum(spread, size * 2.0**-25) + np.median(spread.ravel()[::1525])
    squares, allowed = error**2, allowance**2
    slices = [(squares.sum(axes) / allowed.sum(axes)).max() for axes in ((0, 2, 3), (0, 1, 3), (0, 1, 2), 3)]
    return own, counts, compared, noise / np.linalg.norm(spread), worst / size.max(), (error / allowance).max(), slices


def figures():
    output, floor = _output_and_floor()
    arrays = output.numpy(), floor.expected.numpy(), floor.spread.numpy()
    ratio = timed(lambda: _in_numpy(*arrays)) / timed(lambda: _figures(output, floor))
    yield "NumPy ÷ our statistics, comparison and `floor_ratio`, on 100M elements", ratio, "at least 3"
    extra = in_a_fresh_process("_output_and_figures") - in_a_fresh_process("_output_and_floor")
    yield "Their extra memory ÷ the output's size", max(0, extra) / output.nbytes, "at most 0.25"


def _runs(number):
    investigate(*stack(2, 256), runs=number)


def many_runs():
    yield (
        "Memory for 1,000 runs ÷ for 100",
        in_a_fresh_process("_runs", 1000) / in_a_fresh_process("_runs", 100),
        "at most 1.2",
    )


def _locate(depth, rows, norms=True):
    spec = device(tempfile.mkdtemp(), dict(effect="roll", op="tanh"))
    assert without_reports(*stack(depth, rows, norms), spec, runs=6, probes=["locate"]).culprit.proven


def _reference(depth, rows):
    model, inputs = stack(depth, rows)
    measure_floors(trace(Flat(model), inputs)[0], inputs)


def depth():
    _locate(1, 64)  # imports
    yield (
        "Time to locate in 601 operators ÷ in 61",
        timed(lambda: _locate(200, 64, False)) / timed(lambda: _locate(20, 64, False)),
        "about 10",
    )


def taps():
    ratio = in_a_fresh_process("_locate", 20, 8192) / in_a_fresh_process("_reference", 20, 8192)
    yield "Memory of the process that judges taps ÷ of a plain reference run", ratio, "at most 2"


def second_look():
    case = load_case("sd-vae", {"preset": "small", "size": 64})

    def to_first_run():
        control = Control(lambda event: isinstance(event, Run) and control.stop())
        return timed(lambda: without_reports(case, None, "onnxruntime", control))

    yield (
        "Time to the first run of a small VAE on onnxruntime, first look ÷ second",
        to_first_run() / to_first_run(),
        "at least 5",
    )


MEASURES = (
    start_up, small_bug, beside_tap_compare, inductor_bug, many_samples, repeats, large_reference, large_memory,
    decoding, figures, many_runs, depth, taps, second_look,
)  # fmt: skip

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        tempfile.tempdir = os.environ["TMPDIR"] = os.environ["WORKBENCH_CACHE"] = scratch
        print("| Ratio | Measured | Target |\n|---|--:|---|")
        for measure in MEASURES:
            for what, value, target in measure() if measure.__name__ in (sys.argv[1:] or [measure.__name__]) else ():
                print(f"| {what} | {value:.2f} | {target} |", flush=True)
