"""How often the workbench is right, beside the checks that people use now.

    python benchmarks/detection.py --cases DIR --log results.jsonl

Each result is appended to the log, and a second call goes on where the first stopped.
"""

import argparse
import copy
import functools
import json
import runpy
import statistics
import tempfile
import time
from pathlib import Path

import faults
import torch
from architectures import AWKWARD, REAL, build
from planted_device import device
from torch._dynamo.utils import same

from workbench.backends.spec import parse_spec
from workbench.cases.case import samples_of, stages_of
from workbench.cases.load import load_case
from workbench.graph.flat import Flat, cast, named_tensors
from workbench.investigation.conduct import conduct
from workbench.investigation.request import Request
from workbench.results.control import Control
from workbench.results.investigation import select
from workbench.results.records import Expected, Finding, Reproducer

PLANTED = 201
PROBES = ("sequence", "stale-memory", "locate", "precision", "reduce")  # those that name a kind, a culprit or a script
PEERS = ("assert_close", "cosine", "dynamo_same")
cases = functools.cache(build)


def healthy_combinations():
    for name in (*REAL, *AWKWARD):
        for backend in ("cpu", "planted")[: 1 + (name != "lstm")]:  # the simulated device has no LSTM kernel
            yield from ((name, backend, dtype) for dtype in ("float32", "bfloat16", "float16"))
    for name in (
        "resnet",
        "llama",
        "long sum",
        "large mean",
        "near tie",
        "rounding",
        "experts",
        "sharp softmax",
        "resize",
    ):
        yield name, "onnxruntime", "float32"
    for name in ("near tie", "rounding", "experts", "sharp softmax", "tiny signal"):
        yield from ((name, backend, "float32") for backend in ("executorch-xnnpack", "vulkan"))


def measure(case, backend, folder, dtype=None, *, runs=None, probes=PROBES, timeout=None):
    began, located = time.monotonic(), []
    control = Control(lambda event: isinstance(event, Finding) and event.culprits and located.append(time.monotonic()))
    spec = parse_spec(backend, {"dtype": dtype, "timeout": timeout})
    found = conduct(Request(case, [spec], runs=runs, out=tempfile.mkdtemp(dir=folder), probes=probes), control)
    return found, {
        "verdict": found.verdict,
        "reason": found.reason,
        "kinds": [finding.kind for finding in found.findings],
        "culprits": [[culprit.op, culprit.module] for culprit in found.findings[0].culprits] if found.findings else [],
        "reproducer": bool(select(found, Reproducer)),
        "to_culprit": located[0] - began if located else None,
        "seconds": time.monotonic() - began,
        **peer_alarms(case, found, dtype),
    }


def peer_alarms(case, found, dtype):
    """Each check sees all of our runs of the first sample, against eager torch on the CPU in the same dtype."""
    (model,), sample = stages_of(case.model).values(), samples_of(case.inputs)[0]
    inputs = [tensor for _, tensor in named_tensors(sample)]
    if dtype:
        model = cast(copy.deepcopy(model), getattr(torch, dtype))
        inputs = [tensor.to(getattr(torch, dtype)) if tensor.is_floating_point() else tensor for tensor in inputs]
    with torch.no_grad():
        want = Flat(model, sample)(*inputs)[0]
    expected = select(found, Expected)[0]
    runs = found.runs.query("sample == 0 and output == @expected.output")
    if runs.status.isin(["crash", "hang"]).any():
        return dict.fromkeys(PEERS, True)
    alarms = dict.fromkeys(PEERS, False)
    for got in map(found.tensor, runs.hash.unique()):
        try:
            torch.testing.assert_close(got, want)
        except AssertionError:
            alarms["assert_close"] = True
        alarms["cosine"] |= not torch.cosine_similarity(got.double().flatten(), want.double().flatten(), 0) >= 0.99
        alarms["dynamo_same"] |= not same(want, got, found.tensor(expected.tensor).double(), log_error=lambda *_: None)
    return alarms


def planted(number, folder):
    for attempt in range(20):
        fault = faults.draw(number, cases, attempt)
        case, options = cases(fault.architecture), {"timeout": 3} if fault.kind == "hang" else {}
        _, result = measure(case, device(folder, fault.plant), folder, fault.dtype, **options)
        if result["verdict"] == "faulty" or _changes_anything(fault, folder):
            right = bool(result["culprits"]) and tuple(result["culprits"][0]) in fault.guilty
            about = {"architecture": fault.architecture, "dtype": fault.dtype, "kind": fault.kind, "plant": fault.plant}
            return {**about, **result, "culprit_right": right}
    raise RuntimeError(f"no draw of fault {number} changes the output")


def _changes_anything(fault, folder):
    """A fault that leaves every bit of the output as it was, say in rows that a ReLU zeroes, is no fault to find."""
    always = {key: value for key, value in fault.plant.items() if key not in ("rate", "launch_rate")}
    case, specs = cases(fault.architecture), (device(folder), device(folder, always))
    sound, struck = (measure(case, spec, folder, fault.dtype, runs=6, probes=())[0].runs.hash for spec in specs)
    return set(struck) != set(sound)


def healthy(name, backend, dtype, folder):
    # The simulated device gets last-bit jitter, so that it is not simply the CPU again.
    spec = device(folder, dict(effect="last_bit", op="addmm")) if backend == "planted" else backend
    return measure(cases(name), spec, folder, dtype, runs=6)[1]


def labelled(path, settings, folder):
    labels = runpy.run_path(str(path))
    backend, _, dtype = labels["BACKEND"].partition(",dtype=")
    _, result = measure(load_case(f"{path}:build", settings), backend, folder, dtype or None, runs=6)
    named = [op for op, _ in result["culprits"]]
    guilty = () if settings else labels.get("GUILTY", ())
    right = all(any(g in op for op in named) for g in guilty) and all(any(g in op for g in guilty) for op in named)
    return {**result, "culprit_right": right}


def jobs(args, folder):
    for path in sorted(args.cases.glob("*.py")) if args.cases else ():
        labels = runpy.run_path(str(path))
        yield (
            "real" if labels["VERDICT"] == "faulty" else "healthy",
            path.stem,
            functools.partial(labelled, path, {}, folder),
        )
        if "HEALTHY_WITH" in labels:
            yield "healthy", f"{path.stem} twin", functools.partial(labelled, path, labels["HEALTHY_WITH"], folder)
    for number in range(PLANTED):
        yield (
            "held out" if faults.is_held_out(number) else "planted",
            str(number),
            functools.partial(planted, number, folder),
        )
    for combination in healthy_combinations():
        yield "healthy", ", ".join(combination), functools.partial(healthy, *combination, folder)


def summary(results):
    def share(rows, test):
        return f"{sum(map(bool, map(test, rows)))} of {len(rows)}"

    yield (
        "| Set | Called faulty | Inconclusive | Culprit right | Reproducer verified | Median s to culprit | "
        + " | ".join(PEERS)
        + " |"
    )
    yield "|---" * (6 + len(PEERS)) + "|"
    for name in ("real", "planted", "held out", "healthy"):
        if rows := [row for row in results if row["set"] == name]:
            times = [row["to_culprit"] for row in rows if row["to_culprit"]]
            cells = [name, *(share(rows, lambda row, v=v: row["verdict"] == v) for v in ("faulty", "inconclusive"))]
            located = [share(rows, lambda row, k=k: row.get(k)) for k in ("culprit_right", "reproducer")]
            cells += [*located, f"{statistics.median(times):.1f}"] if times and name != "healthy" else [""] * 3
            yield f"| {' | '.join([*cells, *(share(rows, lambda row, p=p: row[p]) for p in PEERS)])} |"
    for row in results:
        wanted = "healthy" if row["set"] == "healthy" else "faulty"
        if row["verdict"] != wanted or (wanted == "faulty" and not row["culprit_right"]):
            about = {key: row[key] for key in ("architecture", "dtype", "plant") if key in row}
            yield f"- {row['set']} {row['name']}: {row['verdict']}, culprits {row['culprits'][:2]} {about or ''}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--cases", type=Path, help="a folder of FILE.py:build cases labelled with BACKEND, VERDICT and GUILTY"
    )
    parser.add_argument("--log", type=Path, default=Path("detection.jsonl"))
    parser.add_argument("--sets", nargs="*", default=["real", "planted", "healthy", "held out"])
    args = parser.parse_args()
    args.log.touch()

    def logged():
        return list(map(json.loads, args.log.read_text().splitlines()))

    with tempfile.TemporaryDirectory() as folder:
        for kind, name, job in jobs(args, folder):
            if kind in args.sets and not any((row["set"], row["name"]) == (kind, name) for row in logged()):
                line = json.dumps({"set": kind, "name": name, **job()})
                with args.log.open("a") as log:
                    log.write(line + "\n")
    print(*summary(logged()), sep="\n")


if __name__ == "__main__":
    main()
