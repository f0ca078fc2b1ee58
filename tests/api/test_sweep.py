import contextlib
import json

import pytest
import torch

import workbench as wb
from tests.sweeps.faults import faulty_cpu
from workbench.results.control import Control
from workbench.results.sweep import Point


def linear(M=4, K=4):
    if K % 2:
        raise ValueError("K must be even")
    return torch.nn.Linear(K, 8), (torch.randn(M, K),)


def samples():
    return torch.nn.Linear(8, 8), [(torch.randn(rows, 8),) for rows in (2, 5, 3)]


@pytest.fixture
def sweep(tmp_path):
    def call(case=linear, **options):
        return wb.sweep(case, **{"out": tmp_path / "out", "runs": 1, "progress": False, **options})

    return call


def test_finds_the_rule_of_a_scratch_buffer_that_is_too_small(sweep, planted_device):
    when = "2 * call.args[1].shape[1] < 4 * call.args[1].shape[0]"
    device = planted_device({"effect": "zero_last_row", "op": "addmm", "when": when})

    result = sweep(backend=device, params={"M": range(1, 65), "K": range(2, 129, 2)}, max_points=20)

    assert (result.verdict, result.trigger) == ("faulty", "2 * M > K")
    assert result.reason.startswith("Fails when M > K/2.")
    assert json.loads((result.folder / "report.json").read_text())["trigger"] == "2 * M > K"
    assert (result.folder / "issue.md").read_text().startswith("# \\[simulated\\] linear on planted:0 fails when")
    reopened = wb.load(result.folder)
    assert reopened.points.equals(result.points)
    worst = reopened.points.query("verdict == 'faulty'").iloc[0]
    assert reopened.open(M=worst.M, K=worst.K).verdict == "faulty"

    healthy = sweep(
        backend=planted_device(), params={"M": [worst.M], "K": [worst.K]}, include=result, out=result.folder / "b"
    )
    assert (healthy.verdict, healthy.trigger) == ("healthy", None)
    assert wb.compare(result, healthy).table.change[0] == "fixed"


def test_a_crash_is_a_result_and_a_refusal_is_none(sweep, tmp_path):
    device = faulty_cpu(tmp_path, "x.shape[1] == 4", "os.abort()")

    points = sweep(backend=device, params={"K": [2, 3, 4]}).points

    assert list(zip(points.K, points.verdict, points.kinds, strict=True)) == [
        (2, "healthy", ""),
        (3, "refused", ""),
        (4, "faulty", "crash"),
    ]
    assert "K must be even" in points.reason[1]


def test_a_parameter_that_the_case_lacks_goes_to_the_backend(sweep, tmp_path):
    device = faulty_cpu(tmp_path, "x.dtype == torch.float16")

    result = sweep(backend=device, params={"dtype": ["float32", "float16"]})

    assert result.trigger == "dtype == 'float16'"
    assert result.points.scale.tolist() == pytest.approx([1, 1.5], abs=0.01)


def test_samples_are_swept_by_their_index(sweep, tmp_path):
    device = faulty_cpu(tmp_path, "len(x) == 5")

    result = sweep(samples, backend=device, params={"sample": range(4)})

    assert result.points.verdict.tolist() == ["healthy", "faulty", "healthy", "refused"]
    assert result.points.reason[3] == "The case has no sample 3. Its samples are 0..2."


@pytest.mark.parametrize("interrupt", [False, True])
def test_a_sweep_that_is_cut_short_keeps_its_points_and_resumes(sweep, tmp_path, interrupt):
    def cut(event):
        if isinstance(event, Point) and event.values == {"M": 2}:
            control.stop()
            if interrupt:
                raise KeyboardInterrupt

    control = Control(cut)
    with pytest.raises(KeyboardInterrupt) if interrupt else contextlib.nullcontext():
        sweep(params={"M": [1, 2, 3]}, progress=control)
    partial = wb.load(tmp_path / "out")
    assert (partial.verdict, partial.points.M.tolist()) == ("inconclusive", [1, 2])
    assert len((tmp_path / "out" / "sweep.csv").read_text().splitlines()) == 3

    resumed = sweep(params={"M": [1, 2, 3]})

    assert (resumed.verdict, resumed.points.M.tolist()) == ("healthy", [1, 2, 3])
    assert resumed.points.folder[:2].tolist() == partial.points.folder.tolist()
    log = (tmp_path / "out" / "sweep.jsonl").read_bytes()
    sweep(params={"M": [1, 2, 3]})
    assert (tmp_path / "out" / "sweep.jsonl").read_bytes() == log


def test_a_larger_budget_goes_on_with_the_same_search(sweep):
    first = sweep(params={"M": range(1, 100)}, max_points=2).points

    second = sweep(params={"M": range(1, 100)}, max_points=3).points

    assert first.M.tolist() == [1, 99]
    assert (len(second), second.folder[:2].tolist()) == (3, first.folder.tolist())


def test_a_different_request_or_a_changed_plugin_is_not_resumed(sweep, tmp_path):
    plugin = tmp_path / "plugin.py"
    plugin.write_text("")
    sweep(params={"M": [1]}, plugin=str(plugin))

    with pytest.raises(wb.InputError, match="different parameters"):
        sweep(params={"M": [1, 2]}, plugin=str(plugin))
    plugin.write_text("fixed = True")
    with pytest.raises(wb.InputError, match="different backend"):
        sweep(params={"M": [1]}, plugin=str(plugin))


def test_a_backend_that_does_not_start_ends_the_sweep_at_its_first_point(sweep, tmp_path):
    with pytest.raises(wb.UnavailableError, match="no_such_plugin"):
        sweep(backend="vendor:0,plugin=no_such_plugin", params={"M": range(1, 500)})

    assert wb.load(tmp_path / "out").points.verdict.tolist() == ["could not run"]


def test_a_swept_path_does_not_publish_the_home_folder(sweep, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    plugin = faulty_cpu(tmp_path, "True").partition("=")[2]

    result = sweep(params={"plugin": [plugin, None]})

    assert result.trigger == "plugin == '~/faulty_linear.py'"
    for name in ("sweep.csv", "sweep.jsonl", "report.json", "issue.md", "report.html"):
        assert plugin not in (result.folder / name).read_text()


def test_a_case_that_refuses_every_point_is_a_wrong_call(sweep):
    with pytest.raises(wb.InputError, match="K must be even"):
        sweep(params={"K": [1, 3]})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"params": {"m": [1]}}, "no setting 'm', and the backend cpu no such option. Did you mean M?"),
        ({"params": {"M": [1]}, "settings": {"N": 1}}, "linear has no setting 'N'"),
        ({"params": {"M": [1]}, "settings": {"M": 1}}, "M is both fixed and swept"),
        ({"params": {"M": [1]}, "backend": "cpuu"}, "There is no backend 'cpuu'"),
        ({"params": {"M": [1]}, "reference": "cpuu"}, "There is no backend 'cpuu'"),
        ({"params": {"M": [1]}, "backend": ["cpu", "cuda"]}, "A sweep takes one backend"),
        ({"params": {"M": [1]}, "runs": 0}, "runs=0"),
        ({"params": {"M": [1]}, "executor": 4}, "Pass a concurrent.futures executor"),
        ({"params": {"M": [1]}, "case": torch.nn.GELU()}, "has no settings to vary"),
        ({"params": {"M": "1..4"}}, "Pass a list or a range"),
        ({"params": {"M": []}}, "M has 0 values"),
        ({"params": {}}, "at least one parameter"),
        ({"params": {"M": range(20_000)}, "exhaustive": True}, "at most 10,000"),
    ],
)
def test_a_wrong_call_is_refused_before_anything_is_written(sweep, tmp_path, options, message):
    with pytest.raises(wb.InputError) as error:
        sweep(**options)

    assert message in str(error.value)
    assert not (tmp_path / "out").exists()
