"""Whole scans, of faults that are planted on the simulated device."""

import json
import os
from xml.etree import ElementTree

import pytest
from distributed import Client, LocalCluster

import workbench as wb
from workbench.cli.main import main
from workbench.results.control import Control
from workbench.results.scan import OperatorResult
from workbench.scans import lanes

OPS = "tanh,nn.functional.gelu,sigmoid,rand_like"


@pytest.fixture(scope="module")
def device(planted_device):
    return planted_device(
        {"effect": "scale", "op": "gelu", "width": 2051}, {"effect": "crash", "op": "sigmoid", "width": 33}
    )


@pytest.fixture(scope="module")
def resumed(device, tmp_path_factory):
    """A scan on a Dask cluster that is stopped after one operator, and then goes on from the command line."""
    out = tmp_path_factory.mktemp("scans") / "first"
    control = Control(lambda event: isinstance(event, OperatorResult) and control.stop())
    options = {"n_workers": 1, "threads_per_worker": 1, "processes": False, "dashboard_address": None}
    with LocalCluster(**options) as cluster, Client(cluster) as client:
        stopped = wb.scan(device, ops=OPS, dtype="float32", probes=(), executor=client, out=out, progress=control)
    arguments = ["scan", "--backend", device, "--ops", OPS, "--dtype", "float32", "--out", str(out)]
    return stopped, main([*arguments, "--probes", "none", "--jobs", "1"]), out


def test_a_stopped_scan_keeps_what_it_has_and_does_not_pass(resumed):
    stopped, _, out = resumed
    log = [json.loads(line) for line in (out / "scan.jsonl").read_text().splitlines()]

    assert 1 <= len(stopped.operators) < 4
    assert not stopped.passed
    assert [event.get("event") for event in log].count("OperatorResult") == 4


def test_each_fault_is_an_investigation_of_its_one_case(resumed):
    _, status, out = resumed
    report = json.loads((out / "report.json").read_text())
    operators = {entry["op"]: entry for entry in report["operators"]}

    assert status == 1
    assert {op: entry["verdict"] for op, entry in operators.items()} == {
        "nn.functional.gelu": "faulty",
        "sigmoid": "faulty",
        "tanh": "healthy",
    }
    assert report["skipped"][0]["reason"] == "It was left out because it draws random numbers."
    assert "2051" in operators["nn.functional.gelu"]["faults"][0]["calls"]
    assert wb.load(out / operators["nn.functional.gelu"]["folder"]).verdict == "faulty"
    assert (out / operators["sigmoid"]["folder"] / "issue.md").exists()
    assert ElementTree.parse(out / "junit.xml").find("testsuite").get("failures") == "2"


def test_a_crash_costs_one_case(resumed):
    scan = wb.load(resumed[2])
    row = scan.operators.set_index("op").loc["sigmoid"]

    assert scan.open("sigmoid").findings[0].kind == "crash"
    assert (row.cases_faulty, row.cases_suspect, row.cases_not_tried) == (1, 0, 0)
    assert row.cases_healthy > 10


def test_another_call_never_resumes_it(resumed, device):
    with pytest.raises(wb.InputError, match="holds a scan with other operators"):
        wb.scan(device, ops="tanh", dtype="float32", out=resumed[2])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"backend": "cpu,quantize=8da4w"}, "--ops quantized"),
        ({"dtype": "float33"}, "float33"),
        ({"ops": "mul,,add"}, "empty name"),
        ({"jobs": 0}, "jobs=0"),
        ({"known": "nowhere"}, "holds no scan.jsonl"),
        ({"probes": ["locat"]}, "no probe 'locat'"),
    ],
)
def test_a_wrong_call_is_refused_at_once(arguments, words, tmp_path):
    with pytest.raises(wb.InputError, match=words):
        wb.scan(**arguments, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_sample_that_kills_torch_itself_is_passed_over():
    def work():
        done = []
        for label in ("first", "deadly", "last"):
            try:
                with lanes.risking(label):
                    if label == "deadly":
                        os.abort()
                    done.append(label)
            except lanes.LaneDied:
                continue
        return done

    try:
        assert lanes.in_a_lane(work, Control()) == ["first", "last"]
    finally:
        lanes.close_lanes()


def test_work_that_kills_its_process_gives_way_to_its_fallback():
    try:
        assert lanes.in_a_lane(os.abort, Control(), [lambda: "fallback"]) == "fallback"
    finally:
        lanes.close_lanes()
