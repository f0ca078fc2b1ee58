"""Speed and memory, each as a ratio measured in one run. Use an idle machine.

python benchmarks/speed.py [NAME ...]
"""

import os
import subprocess
import sys
import tempfile
import time

import numpy as np
import torch
from detection import device
from torch import nn

import workbench as wb
from workbench.api.investigate import make_request
from workbench.cases.load import load_case
from workbench.graph.flat import Flat
from workbench.graph.reference import measure_floors
from workbench.graph.trace import trace
from workbench.investigation.conduct import conduct
from workbench.numerics.metrics import difference, statistics
from workbench.results.control import Control
from workbench.results.records import Run


def timed(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def investigate(*args, **options):
    return wb.investigate(*args, out=tempfile.mkdtemp(), progress=False, **options)


def peak_memory(name, *arguments):
    """Of a fresh process that makes one call."""
    code = f"import speed; speed.{name}(*{arguments!r}); print(speed.resident_peak())"
    return int(subprocess.check_output([sys.executable, "-c", code], cwd=os.path.dirname(os.path.abspath(__file__))))


def resident_peak():
    with open("/proc/self/status") as status:  # getrusage would start from the parent's peak
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))


def stack(depth, rows, norms=True):
    torch.manual_seed(0)
    # With hundreds of norms and no skip connections, rounding alone would decide the output.
    first = (lambda: nn.LayerNorm(128)) if norms else nn.Hardtanh
    layers = [layer for _ in range(depth) for layer in (first(), nn.Linear(128, 128), nn.GELU())]
    return nn.Sequential(*layers, nn.Tanh()), (torch.randn(rows, 128),)


def repeats():
    case = load_case("sd-vae", {"checkpoint": "random"})

    def bare():
        inputs = case.inputs[0]
        for stage in case.model.values():
            graph, outputs = trace(Flat(stage), inputs)
            measure_floors(graph, inputs)
            inputs = outputs
        with torch.no_grad():
            for _ in range(20):
                nn.Sequential(*case.model.values())(*case.inputs[0])

    plain, ours = timed(bare), timed(lambda: investigate(case, backend="cpu", runs=20))
    yield "20 repeats of the VAE on cpu ÷ a bare loop and the reference", ours / plain, "at most 1.15"


def _pair():
    reference = torch.randn(100_000_000)
    return torch.randn(100_000_000).mul_(1e-3).add_(reference), reference


def _figures(output, reference):
    return statistics(output), difference(output, reference)


def _pair_and_figures():
    _figures(*_pair())


def figures():
    def in_numpy(a, b):
        finite = a[np.isfinite(a)].astype(np.float64)
        own = finite.min(), finite.max(), finite.mean(), finite.std(), np.abs(finite).max()
        counts = (a == 0).mean(), np.isnan(a).sum(), np.isinf(a).sum()
        a, b = a.astype(np.float64), b.astype(np.float64)
        error = a - b
        noise, signal = np.linalg.norm(error), np.linalg.norm(b)
        return own, counts, np.ptp(b) / noise, signal / noise, a @ b / np.linalg.norm(a) / signal, np.abs(error).max()

    output, reference = _pair()
    ratio = timed(lambda: in_numpy(output.numpy(), reference.numpy())) / timed(lambda: _figures(output, reference))
    yield "NumPy ÷ our statistics and comparison, on 100M elements", ratio, "at least 3"
    extra = peak_memory("_pair_and_figures") - peak_memory("_pair")
    yield "Their extra memory ÷ the output's size", max(0, extra) / output.nbytes, "at most 0.25"


def _runs(number):
    investigate(*stack(2, 256), runs=number)


def many_runs():
    yield "Memory for 1,000 runs ÷ for 100", peak_memory("_runs", 1000) / peak_memory("_runs", 100), "at most 1.2"


def _locate(depth, rows, norms=True):
    spec = device(tempfile.mkdtemp(), dict(effect="roll", op="tanh"))
    found = conduct(
        make_request(*stack(depth, rows, norms), spec, runs=6, probes=["locate"], out=tempfile.mkdtemp()), Control()
    )
    assert found.culprit.proven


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
    ratio = peak_memory("_locate", 20, 8192) / peak_memory("_reference", 20, 8192)
    yield "Memory of the process that judges taps ÷ of a plain reference run", ratio, "at most 2"


def second_look():
    case = load_case("sd-vae", {"preset": "small"})

    def to_first_run():
        control = Control(lambda event: isinstance(event, Run) and control.stop())
        return timed(lambda: conduct(make_request(case, backend="onnxruntime", out=tempfile.mkdtemp()), control))

    yield (
        "Time to the first run of a small VAE on onnxruntime, first look ÷ second",
        to_first_run() / to_first_run(),
        "at least 5",
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        tempfile.tempdir = os.environ["TMPDIR"] = os.environ["WORKBENCH_CACHE"] = scratch
        print("| Ratio | Measured | Target |\n|---|--:|---|")
        for measure in (repeats, figures, many_runs, depth, taps, second_look):
            for what, value, target in measure() if measure.__name__ in (sys.argv[1:] or [measure.__name__]) else ():
                print(f"| {what} | {value:.2f} | {target} |", flush=True)
