import itertools
import os
import signal
import threading
from concurrent.futures import BrokenExecutor, Future, ThreadPoolExecutor

import pytest
import torch
from distributed import Client, LocalCluster

import workbench as wb
from tests.sweeps.faults import faulty_cpu
from workbench.results.control import Control
from workbench.results.sweep import Point, workers_of

QUICK = {"runs": 1, "progress": False}
CASE = """
import torch

def build(M=1):
    return torch.nn.Linear(4, 8), (torch.randn(M, 4),)
"""
# Notes when each process that loaded it was computing.
STOPWATCH = """
import time, torch

linear = torch.nn.functional.linear

def timed(*args):
    began = time.time()
    time.sleep(0.3)
    with open({log!r}, "a") as log:
        log.write(f"{{began}} {{time.time()}}\\n")
    return linear(*args)

torch.nn.functional.linear = timed
"""


def linear(M=1):
    return torch.nn.Linear(4, 8), (torch.randn(M, 4),)


def test_one_device_runs_one_point_at_a_time(tmp_path):
    plugin, log = tmp_path / "stopwatch.py", tmp_path / "log"
    plugin.write_text(STOPWATCH.format(log=str(log)))

    with ThreadPoolExecutor(3) as pool:
        sweep = wb.sweep(
            linear, backend=f"cpu,plugin={plugin}", params={"M": [1, 2, 3]}, executor=pool, out=tmp_path / "a", **QUICK
        )

    spans = sorted(tuple(map(float, line.split())) for line in log.read_text().splitlines())
    assert (sweep.verdict, len(spans)) == ("healthy", 3)
    assert all(earlier[1] <= later[0] for earlier, later in itertools.pairwise(spans))


def test_a_broken_executor_loses_no_finished_point(tmp_path):
    class BreaksAtTheSecond:
        def submit(self, task, job):
            future = Future()
            if job.values == {"M": 2}:
                future.set_exception(BrokenExecutor("its process died"))
            else:
                future.set_result(task(job))
            return future

    with pytest.raises(wb.UnavailableError, match="make the same call again to resume"):
        wb.sweep(linear, params={"M": [1, 2, 3]}, executor=BreaksAtTheSecond(), out=tmp_path, **QUICK)

    assert sorted(wb.load(tmp_path).points.M) == [1, 3]
    assert wb.sweep(linear, params={"M": [1, 2, 3]}, out=tmp_path, **QUICK).verdict == "healthy"


def test_a_dask_cluster_outlives_a_crash_and_a_killed_worker(tmp_path):
    device = faulty_cpu(tmp_path, "len(x) > 4", "os.abort()")
    case, killed = tmp_path / "case.py", threading.Event()
    case.write_text(CASE)

    def listen(event):
        if isinstance(event, wb.Sweep):
            case.unlink(missing_ok=True)  # the workers must get it from the task
        if isinstance(event, Point) and not killed.is_set():
            killed.set()
            os.kill(pids[next(address for address, tasks in client.processing().items() if tasks)], signal.SIGKILL)

    options = {"host": "127.0.0.1", "scheduler_port": 0, "dashboard_address": None, "local_directory": str(tmp_path)}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster, Client(cluster) as client:
        pids = client.run(os.getpid)
        client.run(lambda: os.environ.update(FLAGOS_RACK="7"))
        sweep = wb.sweep(
            f"{case}:build",
            backend=device,
            params={"M": range(1, 7)},
            runs=1,
            executor=cluster.scheduler_address,
            out=tmp_path / "a",
            progress=Control(listen),
        )
        by_client = wb.sweep(linear, params={"M": [1]}, executor=client, out=tmp_path / "b", **QUICK)

    assert killed.is_set()
    assert (sweep.trigger, sorted(sweep.points.M), by_client.verdict) == ("M > 4", [1, 2, 3, 4, 5, 6], "healthy")
    assert sweep.open(M=6).findings[0].kind == "crash"
    assert workers_of(sweep)[sweep.points.worker[0]].sections["Variables"]["FLAGOS_RACK"] == "7"
