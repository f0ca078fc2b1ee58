"""How often the workbench is right, beside the tools that people use now.

    python benchmarks/detection.py --cases DIR --log results.jsonl

Each result is appended to the log, and a second call goes on where the first stopped.
"""

import argparse
import functools
import json
import runpy
import tempfile
import time
from pathlib import Path

import faults
import peers
from architectures import AWKWARD, PRETRAINED, REAL, build
from planted_device import device
from tables import summary

from workbench.backends.spec import parse_spec
from workbench.cases.load import load_case
from workbench.investigation.conduct import conduct
from workbench.investigation.request import Request
from workbench.results.control import Control
from workbench.results.investigation import select
from workbench.results.records import Finding, Reproducer

PLANTED = 201
SETS = ("real", "planted", "healthy", "held out")
PROBES = ("sequence", "stale-memory", "locate", "precision", "reduce")  # those that name a kind, a culprit or a script
cases = functools.cache(build)


def healthy_combinations():
    for name in (*REAL, *AWKWARD):
        for backend in ("cpu", "planted")[: 1 + (name != "lstm")]:  # the simulated device has no LSTM kernel
            yield from ((name, backend, dtype) for dtype in ("float32", "bfloat16", "float16"))
    small = ("near tie", "rounding", "experts", "sharp softmax")
    for name in ("resnet", "llama", "long sum", "large mean", *small, "resize"):
        yield name, "onnxruntime", "float32"
    for name in (*small, "tiny signal"):
        yield from ((name, backend, "float32") for backend in ("executorch-xnnpack", "vulkan"))
    for name in PRETRAINED:
        yield from ((name, "planted", dtype) for dtype in ("float32", "bfloat16", "float16"))


def investigate(case, backend, folder, dtype, *, runs=None, probes=PROBES, timeout=None, listeners=()):
    spec = parse_spec(backend, {"dtype": dtype, "timeout": timeout})
    request = Request(case, [spec], runs=runs, out=tempfile.mkdtemp(dir=folder), probes=probes)
    return conduct(request, Control(*listeners))


def measure(case, backend, folder, dtype, **options):
    began, located = time.monotonic(), []

    def note(event):
        if isinstance(event, Finding) and event.culprits:
            located.append(time.monotonic() - began)

    found = investigate(case, backend, folder, dtype, listeners=[note], **options)
    return {
        "verdict": found.verdict,
        "reason": found.reason,
        "kinds": [finding.kind for finding in found.findings],
        "culprits": [[culprit.op, culprit.module] for culprit in found.findings[0].culprits] if found.findings else [],
        "reproducer": bool(select(found, Reproducer)),
        "to_culprit": located[0] if located else None,
        "seconds": time.monotonic() - began,
        **peers.alarms(case, found, dtype),
    }


def by_peers(load, spec, dtype, is_right=None, **options):
    answers = peers.blames(load, spec, dtype, **options)
    return {
        tool: {**answer, "right": bool(is_right and answer["named"] and is_right(answer["named"]))}
        for tool, answer in answers.items()
    }


def planted(number, folder):
    fault, spec, result = _first_that_matters(number, folder)
    load, kernel = functools.partial(build, fault.architecture), f"::{fault.plant['op']}"
    return {
        **{key: getattr(fault, key) for key in ("architecture", "dtype", "kind", "plant")},
        **result,
        "culprit_right": bool(result["culprits"]) and tuple(result["culprits"][0]) in fault.guilty,
        "kind_right": not fault.shows_as.isdisjoint(result["kinds"]),
        "peers": by_peers(load, spec, fault.dtype, lambda named: named[0].endswith(kernel), hangs=fault.kind == "hang"),
    }


def _first_that_matters(number, folder):
    """A fault that leaves every bit of the output as it was, say in rows that a ReLU zeroes, is no fault to find."""
    for attempt in range(20):
        fault = faults.draw(number, cases, attempt)
        case, spec = cases(fault.architecture), device(folder, fault.plant)
        result = measure(case, spec, folder, fault.dtype, timeout=3 if fault.kind == "hang" else None)
        always = {key: value for key, value in fault.plant.items() if key not in ("rate", "launch_rate")}
        outputs = (
            frozenset(investigate(case, device(folder, *plants), folder, fault.dtype, runs=6, probes=()).runs.hash)
            for plants in ([], [always])
        )
        if result["verdict"] == "faulty" or len(set(outputs)) > 1:
            return fault, spec, result
    raise RuntimeError(f"no draw of fault {number} changes the output")


def healthy(name, backend, dtype, folder):
    # The simulated device gets last-bit jitter, so that it is not simply the CPU again.
    spec = device(folder, dict(effect="last_bit", op="addmm")) if backend == "planted" else backend
    result = measure(cases(name), spec, folder, dtype, runs=6)
    return {**result, "peers": by_peers(functools.partial(build, name), spec, dtype)}


def labelled(path, settings, folder):
    labels = runpy.run_path(str(path))
    backend, _, dtype = labels["BACKEND"].partition(",dtype=")
    guilty = () if settings else labels.get("GUILTY", ())

    def is_right(named):
        return all(any(g in op for op in named) for g in guilty) and all(any(g in op for g in guilty) for op in named)

    load = functools.partial(load_case, f"{path.absolute()}:build", settings)
    result = measure(load(), backend, folder, dtype or None, runs=6)
    right = is_right([op for op, _ in result["culprits"]])
    return {**result, "culprit_right": right, "peers": by_peers(load, backend, dtype, is_right)}


def jobs(labelled_cases):
    """The set, name, function and arguments of each."""
    for path in sorted(labelled_cases.glob("*.py")) if labelled_cases else ():
        labels = runpy.run_path(str(path))
        yield "real" if labels["VERDICT"] == "faulty" else "healthy", path.stem, labelled, (path, {})
        if "HEALTHY_WITH" in labels:
            yield "healthy", f"{path.stem} twin", labelled, (path, labels["HEALTHY_WITH"])
    for number in range(PLANTED):
        yield "held out" if faults.is_held_out(number) else "planted", str(number), planted, (number,)
    for combination in healthy_combinations():
        yield "healthy", ", ".join(combination), healthy, combination


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", type=Path, help="a folder of FILE.py:build cases with BACKEND, VERDICT and GUILTY")
    parser.add_argument("--log", type=Path, default=Path("detection.jsonl"))
    parser.add_argument("--sets", nargs="*", choices=SETS, default=SETS)
    args = parser.parse_args()
    args.log.touch()

    def logged():
        return list(map(json.loads, args.log.read_text().splitlines()))

    for kind, name, job, arguments in jobs(args.cases):
        if kind in args.sets and not any((row["set"], row["name"]) == (kind, name) for row in logged()):
            with tempfile.TemporaryDirectory() as folder:
                line = json.dumps({"set": kind, "name": name, **job(*arguments, folder)})
            with args.log.open("a") as log:
                log.write(line + "\n")
    print(*summary(logged()), sep="\n")


if __name__ == "__main__":
    main()
