"""Sweeps built from records, for the tests of their views. No model runs."""

import math

from workbench.results import sweep as s
from workbench.results.records import Engine, Environment, Finding
from workbench.results.store import SWEEP_LOG, Store
from workbench.results.worst_figures import Figures
from workbench.rules.search import find_rule

DTYPES = ["float16", "float32"]


def built_sweep(folder, space, fails, *, name="linear", driver="1.0", simulated=False):
    sweep = s.Sweep(Store.create(folder, SWEEP_LOG))
    params = {key: ",".join(map(str, values))[:40] for key, values in space.items()}
    s.add(sweep, s.Swept(name, "2026-01-02T03:04:05Z", "0.1.0", "gpu", params, {}, command=f"workbench sweep {name}"))
    s.add(sweep, s.Worker("w1", Environment("PyTorch version: 2.13.0", {"Vulkan": {"driver": driver}})))
    engine = Engine("gpu", "engine 1.0", "GPU 0", simulated=simulated)
    outcome = find_rule(space, lambda points: [fails(**point) for point in points])
    for tried in outcome.points:
        if tried.failed is None:
            point = s.Point(tried.values, "refused", "K must be even.", tried.role)
        elif tried.failed:
            finding = Finding("wrong", "gpu", "model", "The output is 130 times too large.")
            figures = Figures(0.72, 129.0, 130.0, 3e4)
            point = s.Point(tried.values, "faulty", finding.summary, tried.role, (finding,), figures, engine, "w1")
        else:
            figures = Figures(0.99997, 0.008, 1.0, 1.1)
            point = s.Point(tried.values, "healthy", "At the floor.", tried.role, (), figures, engine, "w1")
        s.add(sweep, point)
    s.add(sweep, s.Stated(outcome.expression, outcome.words, outcome.confirmed, math.prod(map(len, space.values()))))
    return sweep


def scale_matrix(folder, *, fixed=False, **options):
    def fails(dtype, scale_dtype):
        return not fixed and (dtype, scale_dtype) == ("float16", "float32")

    return built_sweep(folder, {"dtype": DTYPES, "scale_dtype": DTYPES}, fails, **options)


def scratch_buffer(folder):
    space = {"M": range(1, 257), "K": range(8, 257, 8), "dtype": DTYPES}
    return built_sweep(folder, space, lambda M, K, dtype: (2 if dtype == "float16" else 4) * K < 4 * M)
